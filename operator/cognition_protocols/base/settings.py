"""The base class for settings from environment variables, and the shared input limits."""

import os
from typing import Any, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from cognition_protocols.base.errors import InputError, SessionTooLarge

MIB = 1 << 20
VARIABLE_PREFIX = "COGNITION_PROTOCOLS_"


# Not `pydantic_settings`, whose import loads asyncio, argparse and dotenv into every process.
class Settings(BaseModel):
    """Variables are ``COGNITION_PROTOCOLS_<FIELD>``, unless a field has a ``validation_alias``."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)

    @classmethod
    def list_variables(cls, field_name: str) -> list[str]:
        """Return the variables that set ``field_name``, in order of precedence."""
        alias = cls.model_fields[field_name].validation_alias
        if isinstance(alias, AliasChoices):
            return list(map(str, alias.choices))
        return [str(alias or VARIABLE_PREFIX + field_name.upper())]

    @model_validator(mode="before")
    @classmethod
    def _add_environment(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Add the fields that ``arguments`` lack. The case of a variable's name is ignored."""
        # Helm and Compose pass an omitted value as an empty string.
        environment = {name.upper(): value for name, value in os.environ.items() if value}
        values = dict(arguments)
        for name, field in cls.model_fields.items():
            variables = cls.list_variables(name)
            variable = next((item for item in variables if item in environment), None)
            if variable and arguments.keys().isdisjoint((name, *variables)):
                values[variable if field.validation_alias else name] = environment[variable]
        return values

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the environment, which ``flags`` override unless they are ``None``.

        An error names the variable and never its value.
        """
        overrides = {name: value for name, value in flags.items() if value is not None}
        try:
            return cls(**overrides)
        except ValidationError as error:
            problem = error.errors()[0]
            message = problem["msg"].removeprefix("Value error, ")
            if problem["loc"]:
                name = str(problem["loc"][0])
                field = cls.model_fields.get(name)
                if field and not field.validation_alias:
                    name = VARIABLE_PREFIX + name
                flag = " (or its flag)" if problem["loc"][0] in overrides else ""
                message = f"{name.upper()}{flag}: {message}"
            raise InputError(message) from None


class Limits(Settings):
    """How much input is accepted."""

    max_session_bytes: PositiveInt = Field(
        256 * MIB, description="Maximum bytes of text per session."
    )
    max_session_calls: PositiveInt = Field(200_000, description="Maximum calls per session.")
    max_file_bytes: PositiveInt = Field(
        1024 * MIB, description="Maximum file size, before and after decompression."
    )
    max_message_bytes: PositiveInt = Field(16 * MIB, description="Maximum size of a queue message.")
    max_nesting: PositiveInt = Field(200, description="Maximum nesting depth in a file.")

    def check_session(self, session_id: str, *, calls: int, size: int) -> None:
        """Raise SessionTooLarge, naming the limit, if ``calls`` or ``size`` exceeds it."""
        for actual, limit, unit, variable in (
            (calls, self.max_session_calls, "calls", "MAX_SESSION_CALLS"),
            (size, self.max_session_bytes, "bytes of text", "MAX_SESSION_BYTES"),
        ):
            if actual > limit:
                raise SessionTooLarge(
                    f"session {session_id!r} has more than {limit:,} {unit}; "
                    f"raise COGNITION_PROTOCOLS_{variable} to analyse it"
                )


def format_url_host(host: str) -> str:
    """Return ``host`` as written in a URL, where an IPv6 address needs brackets."""
    return f"[{host.strip('[]')}]" if host.count(":") > 1 else host
