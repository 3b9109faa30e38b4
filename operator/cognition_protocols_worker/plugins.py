"""The base class of both registries."""

from cognition_protocols.protocols.catalog import Registry

__all__ = ["Registry"]
