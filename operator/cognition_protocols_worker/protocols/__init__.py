"""The built-in protocols, under the names that plugins import."""
