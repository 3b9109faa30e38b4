"""Settings for the sandbox's servers and its download cache."""

from pathlib import Path

from pydantic import Field, PositiveFloat

from cognition_protocols.base.settings import Settings


class SandboxSettings(Settings):
    """The local servers of `sandbox run`, the tests and the benchmarks."""

    sandbox_cache: Path | None = Field(
        None, description="The download directory. The default is in the user's cache."
    )
    sandbox_neo4j_version: str = Field(
        "5.26.30",
        pattern=r"^\d+\.\d+\.\d+$",
        description="Neo4j release. 5.26 runs on Java 17 or 21; 2026.11.0 needs 21 or later.",
    )
    sandbox_neo4j_heap: str = Field(
        "2g", pattern=r"^\d+[mMgG]$", description="Largest Java heap of Neo4j, as in `512m`."
    )
    sandbox_start_seconds: PositiveFloat = Field(
        240, description="How long a server may take to become ready."
    )
