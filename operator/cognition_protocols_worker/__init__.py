"""The import paths of the queue worker's plugin API."""
