"""``cognition-protocols annotate``"""

from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer
lazy import pydantic

from cognition_protocols.base.errors import InputError, SessionNotFound
from cognition_protocols.base.filters import parse_key_values
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.cli.options import DataOption, parse_labels
from cognition_protocols.cli.store import create_store
lazy from cognition_protocols.session.payloads import to_number
lazy from cognition_protocols.storage.annotations import Annotations

app = typer.Typer(add_completion=False)

_BOOLEANS = {"true": 1.0, "false": 0.0}


@app.command()
def annotate(
    session: Annotated[str, typer.Argument(metavar="SESSION", help="A stored session's id.")],
    score: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set a score. Repeatable.")
    ] = None,
    note: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The reason for each --score.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set a label. Repeatable.")
    ] = None,
    remove_score: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Remove a score. Repeatable.")
    ] = None,
    remove_label: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Remove a label. Repeatable.")
    ] = None,
    data: DataOption = None,
) -> None:
    """Add scores and labels to a stored session, and print all of its annotations.

    They replace the session's own values, and stay until `forget` deletes the session.
    """
    scores, labels = _parse_scores(score), parse_labels(label)
    removed_scores = dict.fromkeys(remove_score or ())
    removed_labels = dict.fromkeys(remove_label or ())
    if note and not scores:
        raise InputError("--note needs a --score")
    if not (scores or labels or removed_scores or removed_labels):
        raise InputError("expected --score, --label, --remove-score or --remove-label")
    if conflicts := scores.keys() & removed_scores | labels.keys() & removed_labels:
        raise InputError(f"{min(conflicts)!r} cannot be both set and removed")
    try:
        update = Annotations(
            scores=scores | removed_scores,
            notes=dict.fromkeys(scores, note) if note else {},
            labels=labels | removed_labels,
        )
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"invalid {detail['loc'][0]}: {detail['msg']}") from None
    annotations = asyncio.run(_store_annotations(data, session, update))
    for name, value in annotations.override_scores({}).items():
        suffix = f" ({annotations.notes[name]})" if name in annotations.notes else ""
        print(escape_unprintable(f"score {name}={value:.15g}{suffix}"))
    for key, text in annotations.override_labels({}).items():
        print(escape_unprintable(f"label {key}={text}"))


def _parse_scores(texts: list[str] | None) -> dict[str, float]:
    scores = {}
    for name, (text, *other_texts) in parse_key_values("--score", texts).items():
        value = _BOOLEANS.get(text.lower(), to_number(text))
        if value is None:
            raise InputError(f"--score {name}: {text!r} is not a finite number, true or false")
        if other_texts:
            raise InputError(f"--score gives {name!r} more than one value")
        scores[name] = value
    return scores


async def _store_annotations(
    data: Path | None, session_id: str, update: Annotations
) -> Annotations:
    async with create_store(data) as store:
        try:
            return await store.annotate_session(session_id, update)
        except SessionNotFound as error:
            raise InputError(str(error)) from None
