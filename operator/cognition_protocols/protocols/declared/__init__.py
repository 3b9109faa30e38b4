"""Protocols that are declared in YAML, with no code."""

lazy from cognition_protocols.protocols.declared.definition import (
    ProtocolDefinition,
    ProtocolSpec,
    Rubric,
    read_definitions,
)

__all__ = ["ProtocolDefinition", "ProtocolSpec", "Rubric", "read_definitions"]
