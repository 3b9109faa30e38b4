"""The models of ``spec.rules`` and ``spec.selector``."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cognition_protocols.activity.session_events import EVENT_FIELDS, EventKind
from cognition_protocols.base.records import Record
from cognition_protocols.protocols.rules.expressions import compile_expression

_Pattern = Annotated[str, Field(min_length=1, max_length=256, pattern=r"\S")]
_Source = Annotated[str, Field(min_length=1, max_length=1024)]
_Count = Annotated[int, Field(ge=0, le=1_000_000, strict=True)]


def _declare_list(description: str) -> Any:
    return Field(
        default_factory=list,
        max_length=64,
        description=description,
        exclude_if=lambda items: not items,
    )


def _declare_optional(description: str) -> Any:
    return Field(None, description=description, exclude_if=lambda value: value is None)


class Matcher(Record):
    """Matches the events that have any of the listed names."""

    tools: list[_Pattern] = _declare_list("Globs on a tool's name. Its namespace is optional.")
    commands: list[_Pattern] = _declare_list(
        "Each is a program, then words that its arguments contain in that order."
    )
    skills: list[_Pattern] = _declare_list("Globs on the name of an activated skill.")
    reads: list[_Pattern] = _declare_list("Globs on the path of a file that was read.")
    writes: list[_Pattern] = _declare_list("Globs on the path of a file that was written.")
    messages: list[Literal["user", "agent"]] = _declare_list("The senders of a message.")
    delegations: list[_Pattern] = _declare_list("Globs on the agent that work was handed to.")
    agents: list[_Pattern] = _declare_list("Globs on the event's agent. Default: all agents.")
    where: _Source | None = _declare_optional(
        "A CEL condition on `event`. Outside `when`, it can also read `trigger`."
    )

    @property
    def patterns(self) -> dict[EventKind, list[str]]:
        return {kind: patterns for kind in EVENT_FIELDS if (patterns := getattr(self, kind))}

    @field_validator("where")
    @classmethod
    def _compile_where(cls, source: str | None) -> str | None:
        if source is not None:
            compile_expression(source).validate("event", "trigger")
        return source

    @model_validator(mode="after")
    def _require_patterns(self) -> Self:
        if not self.patterns:
            raise ValueError(f"needs at least one of {', '.join(EVENT_FIELDS)}")
        return self


class Rule(Record):
    """A constraint on the events that match `when`, which are its triggers."""

    name: str = Field(
        max_length=63,
        pattern=r"^[A-Za-z][A-Za-z0-9_-]*$",
        description="The name of the rule, and of its metric.",
    )
    description: Annotated[str, Field(max_length=2000)] | None = _declare_optional(
        "What the rule requires, for readers."
    )
    when: Matcher = Field(description="The events that trigger the rule.")
    require_before: Matcher | None = _declare_optional("An event that must precede each trigger.")
    since: Matcher | None = _declare_optional(
        "The `requireBefore` event must follow the last such event before the trigger."
    )
    require_after: Matcher | None = _declare_optional("An event that must follow each trigger.")
    until: Matcher | None = _declare_optional(
        "The `requireAfter` event must precede the first such event after the trigger."
    )
    max_count: _Count | None = _declare_optional("The maximum number of triggers.")
    per: _Source | None = _declare_optional(
        "A CEL expression on `event`. `maxCount` applies to each of its values."
    )
    min_count: _Count | None = _declare_optional("The minimum number of triggers.")

    @property
    def awaits_events(self) -> bool:
        """Whether later events of a live session can resolve a violation."""
        return bool(self.require_after or self.min_count)

    @field_validator("when")
    @classmethod
    def _reject_trigger_variable(cls, when: Matcher) -> Matcher:
        if when.where:
            compile_expression(when.where).validate("event")
        return when

    @field_validator("per")
    @classmethod
    def _compile_per(cls, source: str | None) -> str | None:
        if source is not None:
            compile_expression(source).validate("event")
        return source

    @model_validator(mode="after")
    def _require_one_constraint(self) -> Self:
        constraints = (self.require_before, self.require_after, self.max_count, self.min_count)
        if sum(constraint is not None for constraint in constraints) != 1:
            raise ValueError(
                "needs exactly one of requireBefore, requireAfter, maxCount and minCount"
            )
        for option, constraint, message in (
            (self.since, self.require_before, "since needs requireBefore"),
            (self.until, self.require_after, "until needs requireAfter"),
            (self.per, self.max_count, "per needs maxCount"),
        ):
            if option is not None and constraint is None:
                raise ValueError(message)
        return self


class LabelRequirement(Record):
    """A condition on one label."""

    key: str = Field(min_length=1, max_length=128, description="The label's key.")
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = Field(
        description="How the label relates to `values`."
    )
    values: list[str] = _declare_list("Required for In and NotIn, and otherwise empty.")

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            verb = "takes no" if self.values else "needs"
            raise ValueError(f"the operator {self.operator} {verb} values")
        return self

    def matches(self, values: Collection[str]) -> bool:
        is_present = any(value in self.values for value in values) if self.values else bool(values)
        return is_present == (self.operator in ("In", "Exists"))


class LabelSelector(Record):
    """A Kubernetes label selector. A session must meet all of its conditions."""

    match_labels: dict[str, str] = Field(
        default_factory=dict, description="Labels that the session must have."
    )
    match_expressions: list[LabelRequirement] = _declare_list("Other conditions on labels.")

    def matches(self, labels: Mapping[str, Collection[str]]) -> bool:
        """``labels`` has several values for a key on which a session's records differ."""
        return all(
            value in labels.get(key, ()) for key, value in self.match_labels.items()
        ) and all(item.matches(labels.get(item.key, ())) for item in self.match_expressions)
