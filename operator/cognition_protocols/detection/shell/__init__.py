"""Statically analyzes a shell command line. Nothing here runs a command or opens a file."""
