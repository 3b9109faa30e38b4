"""The embedded store: one SQLite database in a data directory."""
