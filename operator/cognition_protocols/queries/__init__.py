"""Lists, reads and compares results, from files and from either store."""

from cognition_protocols.queries.files import Files
from cognition_protocols.queries.source import Results, Source
from cognition_protocols.results.filters import Selection
lazy from cognition_protocols.queries.stores import DataDirectory, Graph

__all__ = ["DataDirectory", "Files", "Graph", "Results", "Selection", "Source"]
