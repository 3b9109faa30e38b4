"""Support for processes: logging, probes, metrics, retries, auth, child processes and shutdown."""
