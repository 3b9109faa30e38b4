"""Finds out whether AI agents had a coordination protocol, used it, and what it cost.

``analyze(paths)`` works results out from files, and ``reports()`` reads them from the graph.
``compare(paths, by=...)`` compares groups of sessions, from either.
"""

# Lazy, because every command starts by importing this package.
lazy from cognition_protocols.queries.functions import analyze, compare, reports

__all__ = ["analyze", "compare", "reports"]
