"""Receives traces over OTLP, and requests an analysis of each session after its quiet period."""
