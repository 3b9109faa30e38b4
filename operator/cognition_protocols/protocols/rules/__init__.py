"""The rules of a declared protocol: constraints on the order and number of events."""
