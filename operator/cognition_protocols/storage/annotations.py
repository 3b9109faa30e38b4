"""Annotations: the scores and labels that a user adds to a stored session.

A store keeps them apart from the session's calls and results, and applies them whenever it reads
either. So they take effect at once, and no analysis, load or expiry can overwrite them.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import ConfigDict, Field, Strict, StringConstraints, model_validator

from cognition_protocols.analysis.labels import MAX_KEY_LENGTH, MAX_LABELS, MAX_VALUE_LENGTH
from cognition_protocols.base.errors import InputError
from cognition_protocols.base.masking import mask_if_enabled
from cognition_protocols.base.records import Record
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.summary import PartialResult
from cognition_protocols.session import Session
from cognition_protocols.session.scores import MAX_SCORE_NAME_LENGTH, MAX_SCORES

MAX_NOTE_LENGTH = 2000

type _Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
type _ScoreName = Annotated[_Text, Field(max_length=MAX_SCORE_NAME_LENGTH)]
type _Score = Annotated[float, Strict(), Field(allow_inf_nan=False)]
type _Note = Annotated[str, Field(max_length=MAX_NOTE_LENGTH)]
type _LabelKey = Annotated[_Text, Field(max_length=MAX_KEY_LENGTH)]
type _LabelValue = Annotated[_Text, Field(max_length=MAX_VALUE_LENGTH)]


class Annotations(Record):
    """Scores and labels that replace a session's own. A null value removes one."""

    model_config = ConfigDict(extra="forbid", defer_build=False)

    scores: dict[_ScoreName, _Score | None] = Field(default_factory=dict, max_length=MAX_SCORES)
    #: The reason for a score, by the score's name.
    notes: dict[_ScoreName, _Note] = Field(default_factory=dict)
    labels: dict[_LabelKey, _LabelValue | None] = Field(default_factory=dict, max_length=MAX_LABELS)

    @model_validator(mode="after")
    def _check_notes(self) -> Self:
        for name in self.notes:
            if self.scores.get(name) is None:
                raise ValueError(f"the note for {name!r} needs a score of that name")
        return self

    @classmethod
    def from_score_notes(cls, session: Session) -> Annotations:
        """Return the notes of an exported ``session``, with their scores."""
        notes = {name: note[:MAX_NOTE_LENGTH] for name, note in session.score_notes.items()}
        return cls.model_construct(
            scores={name: session.scores[name] for name in notes}, notes=notes
        )

    def merge(self, update: Annotations) -> Annotations:
        """Add ``update``, with its secrets masked. A new score also replaces the old one's note."""
        update = Annotations.model_construct(
            scores={mask_if_enabled(name): score for name, score in update.scores.items()},
            notes={mask_if_enabled(k): mask_if_enabled(note) for k, note in update.notes.items()},
            labels={
                mask_if_enabled(key): value and mask_label_value(key, value)
                for key, value in update.labels.items()
            },
        )
        scores, labels = self.scores | update.scores, self.labels | update.labels
        if len(scores) > MAX_SCORES or len(labels) > MAX_LABELS:
            raise InputError(
                f"a session has at most {MAX_SCORES} annotated scores and {MAX_LABELS} labels"
            )
        notes = {name: note for name, note in self.notes.items() if name not in update.scores}
        notes |= {name: note for name, note in update.notes.items() if note}
        return Annotations(scores=scores, notes=notes, labels=labels)

    def override_scores(self, scores: Mapping[str, float]) -> dict[str, float]:
        return _override_values(scores, self.scores)

    def override_labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        return _override_values(labels, self.labels)

    def apply_to_result(self, result: SessionResult | PartialResult) -> None:
        result.scores, result.score_notes = self.override_scores(result.scores), dict(self.notes)
        result.labels = self.override_labels(result.labels)
        for key in self.labels:
            result.mixed_labels.pop(key, None)

    def apply_to_session(self, session: Session) -> None:
        session.scores, session.score_notes = self.override_scores(session.scores), dict(self.notes)
        # An empty value also hides a label that the analysis would derive.
        session.labels |= {key: value or "" for key, value in self.labels.items()}


def _override_values[T](values: Mapping[str, T], overrides: Mapping[str, T | None]) -> dict[str, T]:
    merged = {**values, **overrides}
    return {key: value for key, value in sorted(merged.items()) if value is not None}


def mask_label_value(key: str, value: str) -> str:
    """Mask ``value`` beside its key, which can be what identifies it as a secret."""
    masked: dict[str, str] = json.loads(mask_if_enabled(json.dumps({key: value})))
    return next(iter(masked.values()))[:MAX_VALUE_LENGTH]
