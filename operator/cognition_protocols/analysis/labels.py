"""Computes a session's labels, which are used to filter and group sessions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from pydantic import Field

from cognition_protocols.base.codes import CodedWarning, get_code
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import Settings
from cognition_protocols.session import Session
from cognition_protocols.session.merging import ENVIRONMENT, normalize_resource
from cognition_protocols.session.payloads import to_text

MAX_LABELS = 64
# A key and a value of these lengths fit in one entry of the graph's index, in any encoding.
MAX_KEY_LENGTH, MAX_VALUE_LENGTH = 128, 1024

_DEFAULT_ATTRIBUTES = ("service.name", "service.version", ENVIRONMENT)


class LabelSettings(Settings):
    """What sessions are filtered and grouped by."""

    label_attributes: str = Field(
        "",
        description="Additional resource attributes to use as labels, separated by commas.",
    )

    @property
    def attributes(self) -> list[str]:
        return self.label_attributes.replace(",", " ").split()

    @property
    def resource_attributes(self) -> set[str]:
        """All resource attributes that become labels."""
        return {*_DEFAULT_ATTRIBUTES, *self.attributes}


class SessionLabels(NamedTuple):
    labels: dict[str, str]
    warnings: list[str]
    #: The labels that have several values, and so are not in ``labels``.
    mixed_labels: dict[str, list[str]]


def compute_labels(session: Session, attributes: Sequence[str] = ()) -> SessionLabels:
    """Compute the labels of ``session``. Explicit labels take precedence over derived ones."""
    resource = normalize_resource(session.resource)
    derived_labels = {"model": _find_main_model(session)}
    derived_labels |= {name: resource.get(name, "") for name in (*_DEFAULT_ATTRIBUTES, *attributes)}
    mixed = {
        key: [value for value in values if len(value) <= MAX_VALUE_LENGTH]
        for key, values in session.mixed_labels.items()
        if (key in derived_labels or key not in resource)
        and key not in session.labels
        and len(key) <= MAX_KEY_LENGTH
    }
    mixed = dict(islice(mixed.items(), MAX_LABELS))
    warnings: list[str] = [
        CodedWarning(
            "MixedLabels",
            f"records with the same session_id are merged, and differ in the label {key[:40]!r} "
            f"({', '.join(repr(value[:40]) for value in values[:4])}), so "
            "--where matches each value and the session is in no group by it; "
            "give each run its own "
            "session id, or compare directories with --by path",
        )
        for key, values in mixed.items()
    ]
    derived_labels = {key: value for key, value in derived_labels.items() if key not in mixed}
    pairs = {key.strip(): value.strip() for key, value in (derived_labels | session.labels).items()}
    pairs = {key: value for key, value in pairs.items() if key and value}
    valid_keys = [
        k
        for k, value in pairs.items()
        if len(k) <= MAX_KEY_LENGTH and len(value) <= MAX_VALUE_LENGTH
    ]
    labels = {key: pairs[key] for key in sorted(valid_keys[:MAX_LABELS])}
    if dropped_keys := [key for key in pairs if key not in labels]:
        suffix = f" and {len(dropped_keys) - 1} more" if dropped_keys[1:] else ""
        warning = CodedWarning(
            "LabelDropped",
            f"the label {dropped_keys[0][:40]!r}{suffix} cannot "
            f"be kept: a session has at most {MAX_LABELS}, with keys of up to "
            f"{MAX_KEY_LENGTH} characters "
            f"and values of up to {MAX_VALUE_LENGTH:,}",
        )
        warnings.append(warning)
    return SessionLabels(labels, warnings, mixed)


def get_mixed_label_warnings(session: Session) -> list[str]:
    """Return the warnings about mixed labels that release 0.2.0 stored with a session."""
    return [warning for warning in session.warnings if get_code(warning) == "MixedLabels"]


def validate_labels(labels: Mapping[str, object]) -> dict[str, str]:
    """Return user-supplied ``labels`` as strings. Raise InputError if they exceed the limits."""
    texts = {to_text(key): to_text(value) for key, value in labels.items()}
    for problem in compute_labels(Session("", labels=texts)).warnings:
        raise InputError(problem)
    return texts


def _find_main_model(session: Session) -> str:
    """Return the model with the most tokens, breaking ties by call count."""
    tokens: dict[str, int] = defaultdict(int)
    calls: dict[str, int] = defaultdict(int)
    for call in session.llm_calls:
        if call.model:
            tokens[call.model] += call.usage.total if call.usage else 0
            calls[call.model] += 1
    return max(sorted(calls), key=lambda model: (tokens[model], calls[model]), default="")
