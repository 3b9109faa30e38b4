"""Shared by all packages: errors, settings, records, and the safe handling of untrusted text."""
