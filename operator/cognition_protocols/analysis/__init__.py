"""The analysis pipeline: read a session, detect protocols, evaluate them, and record each step."""
