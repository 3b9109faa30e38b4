"""Scores: numbers that the user knows about a session and its trace does not, such as a reward."""

from collections.abc import Iterable
from typing import Any

from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.session.payloads import to_number

MAX_SCORES, MAX_SCORE_NAME_LENGTH = 64, 128


def parse_scores(values: Iterable[Any]) -> tuple[dict[str, float], list[str]]:
    """Merge the ``scores`` of one session's records. Return them, and a warning if any is dropped.

    A boolean is 1 or 0, and null is a score that is not known.
    """
    scores: dict[str, float] = {}
    errors: dict[str, str] = {}
    warnings: list[str] = []
    for value in values:
        if not isinstance(value, dict | None):
            warnings = ['scores is left out, because it is not an object such as {"reward": 1}']
            continue
        for name, raw_score in (value or {}).items():
            score = float(raw_score) if isinstance(raw_score, bool) else to_number(raw_score)
            if raw_score is None:
                continue
            if score is None:
                errors[name] = "its value is not a finite number"
            elif not 0 < len(name) <= MAX_SCORE_NAME_LENGTH:
                errors[name] = f"a name must have 1 to {MAX_SCORE_NAME_LENGTH} characters"
            elif name not in scores and len(scores) == MAX_SCORES:
                errors[name] = f"a session has at most {MAX_SCORES} scores"
            elif scores.setdefault(name, score) != score:
                errors[name] = "records with the same session id give it different values"
    if errors:
        name, cause = next(iter(errors.items()))
        suffix = f" ({len(errors)} scores are left out in total)" if len(errors) > 1 else ""
        warnings.append(f"the score {name[:40]!r} is left out, because {cause}{suffix}")
    return (
        {name: score for name, score in scores.items() if name not in errors},
        [CodedWarning("ScoreDropped", warning) for warning in warnings],
    )
