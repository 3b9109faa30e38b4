"""The read side: what a result is, and how results are filtered, checked and aggregated."""
