"""Reads harness files, which declare tools and listings that no built-in dialect describes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints, ValidationError, field_validator

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.records import Record
from cognition_protocols.base.settings import Settings
from cognition_protocols.session import Declaration, DeclaredListing, DeclaredTool
lazy from cognition_protocols.base.yaml_files import (
    format_validation_error,
    get_primary_error,
    read_documents,
)


def _to_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Texts = Annotated[list[_Text], BeforeValidator(_to_list)]


class _ShellTool(Record):
    name: _Text
    argument: _Text


class _SkillTool(_ShellTool):
    refusals: _Texts = Field(default_factory=list)


class _Listing(Record):
    heading: _Text
    entry: _Text
    end: _Text | None = None

    @field_validator("entry")
    @classmethod
    def check_placeholder(cls, entry: str) -> str:
        if entry.count("{skill}") != 1:
            raise ValueError("must contain {skill} exactly once")
        return entry


class _Harness(Record):
    skill_tools: Annotated[list[_SkillTool], BeforeValidator(_to_list)] = []  # noqa: RUF012
    shell_tools: Annotated[list[_ShellTool], BeforeValidator(_to_list)] = []  # noqa: RUF012
    other_tools: _Texts = Field(default_factory=list)
    listings: Annotated[list[_Listing], BeforeValidator(_to_list)] = []  # noqa: RUF012
    other_lists: _Texts = Field(default_factory=list)

    def iter_declarations(self) -> Iterator[Declaration]:
        for skill in self.skill_tools:
            yield DeclaredTool(skill.name, "load", skill.argument, tuple(skill.refusals))
        for shell in self.shell_tools:
            yield DeclaredTool(shell.name, "shell", shell.argument)
        for name in self.other_tools:
            yield DeclaredTool(name, "other")
        for listing in self.listings:
            yield DeclaredListing(listing.heading, listing.entry, listing.end or "")
        yield from map(DeclaredListing, self.other_lists)


class HarnessSettings(Settings):
    """The tools of a harness that is not built in."""

    harness_file: Path | None = Field(
        None, description="A YAML file that declares the harness's tools."
    )


def load_declarations(files: Iterable[Path] = ()) -> tuple[Declaration, ...]:
    """Load the tools and listings declared in the configured harness file and in ``files``."""
    configured_path = HarnessSettings.load().harness_file
    tools_by_name: dict[str, tuple[Path, DeclaredTool]] = {}
    listings: list[DeclaredListing] = []
    for path in filter(None, [configured_path, *files]):
        declarations = _read_harness_file(path)
        listings += (item for item in declarations if isinstance(item, DeclaredListing))
        for tool in (item for item in declarations if isinstance(item, DeclaredTool)):
            earlier_path, earlier_tool = tools_by_name.setdefault(tool.name, (path, tool))
            if earlier_tool != tool:
                qualifier = "twice" if earlier_path == path else f"differently in {earlier_path}"
                raise InputError(f"{path}: the tool {tool.name!r} is declared {qualifier}")
    return (*(tool for _, tool in tools_by_name.values()), *dict.fromkeys(listings))


def _read_harness_file(path: Path) -> list[Declaration]:
    try:
        harnesses = [
            _Harness.model_validate(document, extra="forbid", by_name=False, by_alias=True)
            for document in read_documents(path)
        ]
    except ValidationError as error:
        problem = format_validation_error(error)
        error_type = get_primary_error(error)["type"]
        if error_type == "string_type":
            problem += "; put it in quotes"
        elif error_type == "extra_forbidden":
            problem += f"; {_KEYS_HINT}"
        raise InputError(f"{path}: {problem}") from None
    if declarations := [item for harness in harnesses for item in harness.iter_declarations()]:
        return declarations
    raise InputError(f"{path}: declares no tool or listing; {_KEYS_HINT}")


_KEYS_HINT = (
    "a harness file has skillTools (name, argument, refusals), shellTools (name, argument), "
    "otherTools, listings (heading, entry, end) and otherLists"
)
