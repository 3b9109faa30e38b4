"""The CLI commands. Each module parses its arguments and delegates to a lower layer."""
