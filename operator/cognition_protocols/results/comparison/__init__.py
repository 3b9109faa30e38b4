"""Compares groups of sessions. Importing ``inference`` loads scipy, which is slow."""
