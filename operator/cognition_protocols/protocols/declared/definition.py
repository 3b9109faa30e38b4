"""The CognitionProtocol models, from which its CRD is generated, and their file reader."""

import hashlib
import json
import re
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.filters import DURATION_PATTERN
from cognition_protocols.base.records import Record
from cognition_protocols.base.yaml_files import (
    format_validation_error,
    get_primary_error,
    iter_resources,
    strip_resource_header,
)
from cognition_protocols.protocols.declared.evaluator import ALL_RULES_METRIC
from cognition_protocols.protocols.declared.metrics import GENERAL_METRICS, STEP_METRIC_PATTERN
from cognition_protocols.protocols.rules.spec import LabelSelector, Rule

# Both pydantic and the API server evaluate these patterns, so they use only RE2 syntax.
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
#: The name of a Kubernetes resource.
ProtocolName = Annotated[str, Field(max_length=253, pattern=rf"^{_LABEL}(\.{_LABEL})*$")]
_Prefix = Annotated[str, Field(min_length=1, max_length=128, pattern=r"^[^\s*]+$")]
_Step = Annotated[str, Field(min_length=1, max_length=128, pattern=r"^[^\s*]+( [^\s*]+)*$")]

_GENERAL_NAME_MESSAGE = "is the name of a general metric"
_NAME_RULE: dict[str, Any] = {
    "x-kubernetes-validations": [
        {"rule": f"!(self in {list(GENERAL_METRICS)})", "message": _GENERAL_NAME_MESSAGE}
    ]
}
_STEP_NAME_MESSAGE = "a rubric cannot have the name of a step metric"
_EMPTY_SPEC_MESSAGE = "needs skillPrefixes, rules, steps or rubrics"
_SPEC_RULES: dict[str, Any] = {
    "x-kubernetes-validations": [
        {
            "rule": "has(self.skillPrefixes) || has(self.rules) || has(self.steps) || "
            "has(self.rubrics)",
            "message": _EMPTY_SPEC_MESSAGE,
        },
        {
            "rule": "!has(self.steps) || size(self.steps) == 0 || !has(self.rubrics) || "
            f"self.rubrics.all(r, !r.name.matches('{STEP_METRIC_PATTERN}'))",
            "message": _STEP_NAME_MESSAGE,
        },
    ]
}
_LIST_MAP_BY_NAME: dict[str, Any] = {
    "x-kubernetes-list-type": "map",
    "x-kubernetes-list-map-keys": ["name"],
}

_UNIQUE_STEPS_RULE: dict[str, Any] = {
    "x-kubernetes-validations": [
        {"rule": "self.all(a, self.exists_one(b, a == b))", "message": "a step is repeated"}
    ]
}


class Rubric(Record):
    """A question that the judge scores from 0 to 1."""

    name: str = Field(
        min_length=1,
        max_length=63,
        # Excludes the characters that have a meaning in a threshold expression.
        pattern=r"^[^\s/<>=]+( [^\s/<>=]+)*$",
        description="The name of the metric. It cannot contain /, <, > or =.",
        json_schema_extra=_NAME_RULE,
    )
    question: str = Field(
        min_length=1,
        max_length=2000,
        pattern=r"\S",
        description="What the judge is asked about the session. Yes scores 1, and no scores 0.",
    )

    @field_validator("name")
    @classmethod
    def _reject_general_name(cls, name: str) -> str:
        if name in GENERAL_METRICS:
            raise ValueError(f"{name} {_GENERAL_NAME_MESSAGE}")
        return name


class ProtocolSpec(Record):
    """How to recognise the protocol, and what to ask about a session that used it."""

    model_config = ConfigDict(json_schema_extra=_SPEC_RULES)

    skill_prefixes: list[_Prefix] = Field(
        default_factory=list,
        min_length=1,
        max_length=32,
        description="A skill belongs to the protocol if its name is, or starts with, one of "
        "these. They are literal and case-sensitive, and contain no space or *. Without them, "
        "the protocol applies to every selected session.",
        exclude_if=lambda prefixes: not prefixes,
    )
    selector: LabelSelector | None = Field(
        None,
        description="The sessions that the protocol applies to, by label. Default: all.",
        exclude_if=lambda selector: selector is None,
    )
    rules: list[Rule] = Field(
        default_factory=list,
        max_length=64,
        description="Constraints on what agents did. Each is also a metric of its name.",
        json_schema_extra=_LIST_MAP_BY_NAME,
        exclude_if=lambda rules: not rules,
    )
    steps: list[_Step] = Field(
        default_factory=list,
        max_length=16,
        description="What agents should do, in order. Each is the literal name of a skill, a "
        "script, a program or a tool. A script or a program may be followed by arguments that it "
        "must be given.",
        json_schema_extra=_UNIQUE_STEPS_RULE,
        exclude_if=lambda steps: not steps,
    )
    rubrics: list[Rubric] = Field(
        default_factory=list,
        max_length=16,
        description="Judged metrics. One call to the judge answers them all.",
        json_schema_extra=_LIST_MAP_BY_NAME,
    )
    reanalyze_window: str | None = Field(
        None,
        pattern=DURATION_PATTERN,
        description="The operator applies each new revision to the stored sessions that started "
        "within this duration, such as 720h or 30d. Default: to none.",
        exclude_if=lambda window: window is None,
    )
    reanalyze_judge_sessions: int = Field(
        0,
        ge=0,
        le=2**31 - 1,
        description="For how many of those sessions the judge may be asked, per revision.",
        exclude_if=lambda count: not count,
    )

    @field_validator("rubrics")
    @classmethod
    def _reject_duplicate_rubrics(cls, rubrics: list[Rubric]) -> list[Rubric]:
        names = [rubric.name for rubric in rubrics]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the name {duplicates[0]!r} is repeated")
        return rubrics

    @field_validator("steps")
    @classmethod
    def _reject_duplicate_steps(cls, steps: list[str]) -> list[str]:
        if duplicates := [step for step in steps if steps.count(step) > 1]:
            raise ValueError(f"the step {duplicates[0]!r} is repeated")
        return steps

    @model_validator(mode="after")
    def _reject_empty_spec(self) -> Self:
        if not (self.skill_prefixes or self.rules or self.steps or self.rubrics):
            raise ValueError(_EMPTY_SPEC_MESSAGE)
        return self

    @model_validator(mode="after")
    def _reject_rule_name_conflicts(self) -> Self:
        names = [ALL_RULES_METRIC, *GENERAL_METRICS, *(rubric.name for rubric in self.rubrics)]
        if self.rules and names.count(ALL_RULES_METRIC) > 1:
            raise ValueError(f"a rubric cannot be named {ALL_RULES_METRIC} if there are rules")
        for rule in self.rules:
            if rule.name in names or re.match(STEP_METRIC_PATTERN, rule.name):
                raise ValueError(f"the rule name {rule.name!r} is used by another rule or metric")
            names.append(rule.name)
        return self

    @model_validator(mode="after")
    def _reject_step_metric_names(self) -> Self:
        for rubric in self.rubrics if self.steps else ():
            if re.match(STEP_METRIC_PATTERN, rubric.name):
                raise ValueError(f"{_STEP_NAME_MESSAGE}, as {rubric.name} has")
        return self


class ProtocolDefinition(Record):
    """A protocol that agents are given as skills."""

    name: ProtocolName = Field(description="The name of the protocol in reports.")
    spec: ProtocolSpec

    @property
    def revision(self) -> str:
        """A hash of the fields that affect results.

        Results store it, so it hashes YAML keys and omits defaults: neither a renamed attribute
        nor a new optional field changes it.
        """
        spec = self.spec.model_dump(mode="json", exclude_defaults=True)
        for rule in spec.get("rules", ()):
            rule.pop("description", None)
        hashed = {key: spec[key] for key in _REVISION_KEYS if key in spec}
        return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:12]


_REVISION_KEYS = ("skillPrefixes", "selector", "rules", "steps", "rubrics")
_PATTERN_MESSAGES = {
    "reanalyzeWindow": "must be a duration such as 720h or 30d",
    "metadata": "must be lower-case letters, digits, - and ., with a letter or digit at each end",
    "skillPrefixes": "must be the literal start of a skill's name, without spaces or *",
    "steps": "must be a literal name, without *, and with single spaces between any arguments",
    "name": "cannot contain /, <, > or =, nor start or end with a space",
    "question": "cannot be blank",
}


class _Metadata(Record):
    name: ProtocolName


class _Header(Record):
    kind: Literal["CognitionProtocol"]
    api_version: Literal["protocols.cognition.io/v1alpha1"]
    metadata: _Metadata


class _Body(Record):
    spec: ProtocolSpec


def read_definitions(path: str | PathLike[str]) -> list[ProtocolDefinition]:
    """Read the resources in a YAML or JSON file: separate documents, or a kubectl list."""
    definitions: dict[str, ProtocolDefinition] = {}
    for location, document in iter_resources(Path(path), "CognitionProtocol"):
        try:
            definition = _parse_definition(document)
        except ValidationError as error:
            raise InputError(f"{location}: {_format_validation_error(error)}") from None
        if definitions.setdefault(definition.name, definition) is not definition:
            raise InputError(f"{location}: protocol {definition.name!r} is declared twice")
    return list(definitions.values())


def _parse_definition(document: Any) -> ProtocolDefinition:
    name = _Header.model_validate(document).metadata.name
    body_fields = strip_resource_header(document)
    body = _Body.model_validate(body_fields, extra="forbid", by_name=False, by_alias=True)
    return ProtocolDefinition(name=name, spec=body.spec)


def _format_validation_error(error: ValidationError) -> str:
    problem, message = get_primary_error(error), ""
    match problem["type"], problem["loc"]:
        case "string_type", ("spec", "steps", int()):
            message = "must be just the name of a skill, a script or a tool"
        case "string_pattern_mismatch", ("spec", "rules", int(), "name"):
            message = "must be a letter, followed by letters, digits, _ and -"
        case "string_pattern_mismatch", ("spec", "rules", *_):
            message = "cannot be blank"
        case "string_pattern_mismatch", location:
            message = next(text for key, text in _PATTERN_MESSAGES.items() if key in location)
    return format_validation_error(error, message)
