"""Renders results in the output formats."""
