"""The connection settings for Neo4j, in the variables that the platform sets."""

from pydantic import AliasChoices, Field, PositiveFloat, SecretStr

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import Settings, format_url_host


class GraphSettings(Settings):
    """The connection to Neo4j."""

    uri: str | None = Field(
        None,
        validation_alias="NEO4J_URI",
        description="Address of the graph. `neo4j+s://` and `bolt+s://` use TLS.",
    )
    host: str = Field(
        "localhost", validation_alias="NEO4J_HOST", description="Ignored if `NEO4J_URI` is set."
    )
    # A string, because Kubernetes sets NEO4J_PORT to a URL if a Service is named neo4j.
    port: str = Field(
        "7687", validation_alias="NEO4J_PORT", description="Ignored if `NEO4J_URI` is set."
    )
    auth: SecretStr | None = Field(
        None,
        validation_alias="NEO4J_AUTH",
        description="`user/password`, or `none`. `NEO4J_PASSWORD` overrides it.",
    )
    username: str = Field(
        "neo4j",
        validation_alias=AliasChoices("NEO4J_USERNAME", "NEO4J_USER"),
        description="User that `NEO4J_PASSWORD` belongs to.",
    )
    password: SecretStr | None = Field(
        None, validation_alias="NEO4J_PASSWORD", description="The user's password."
    )
    database: str = Field(
        "neo4j",
        validation_alias=AliasChoices("NEO4J_DATABASE", "NEO4J_DB"),
        description="Name of the database.",
    )
    graph_check_seconds: PositiveFloat = Field(
        10, le=3600, description="Timeout of a health check, after which Neo4j is unavailable."
    )

    @property
    def address(self) -> str:
        """The URI, which is safe to show."""
        address = self.uri or f"bolt://{format_url_host(self.host)}:{self.port}"
        if "@" in address:
            raise InputError("NEO4J_URI must not contain credentials; put them in NEO4J_AUTH")
        if not address.startswith(("bolt", "neo4j")):
            raise InputError("NEO4J_URI must start with bolt://, neo4j://, bolt+s:// or neo4j+s://")
        return address

    @property
    def credentials(self) -> tuple[str, str] | None:
        if self.password:
            return self.username, self.password.get_secret_value()
        user_and_password = self.auth.get_secret_value() if self.auth else "none"
        if user_and_password == "none":
            return None
        user, slash, password = user_and_password.partition("/")
        if not slash:
            raise InputError("NEO4J_AUTH must be user/password, or none")
        return user, password
