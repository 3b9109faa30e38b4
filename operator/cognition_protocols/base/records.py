"""The base class of every serialized record: JSON output, graph properties and resource status."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, computed_field, model_validator
from pydantic.alias_generators import to_camel

from cognition_protocols.base.codes import list_codes, restore_record_codes


class Record(BaseModel):
    """Fields are snake_case in Python and camelCase when serialized."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, defer_build=True
    )


class RecordWithWarnings(Record):
    """Serializes ``warningCodes`` for the ``warnings`` field, which the subclass declares."""

    if TYPE_CHECKING:
        warnings: list[str]

    _restore_codes = model_validator(mode="before")(restore_record_codes)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warning_codes(self) -> list[str]:
        """The code of each of ``warnings``, in the same order."""
        return list_codes(self.warnings)


def build_cel_rules(*rules: tuple[str, str]) -> dict[str, Any]:
    """Return the schema extension for ``rules``, which are pairs of CEL rule and error message."""
    return {"x-kubernetes-validations": [{"rule": r, "message": m} for r, m in rules]}
