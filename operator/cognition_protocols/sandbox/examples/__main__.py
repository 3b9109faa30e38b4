"""``python -m cognition_protocols.sandbox.examples DIRECTORY [--fleet N]``"""

import json
from pathlib import Path
from typing import Annotated

import typer

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session, pick_scenario


def write_examples(
    directory: Path,
    fleet: Annotated[int, typer.Option(min=0, help="Write this many random sessions.")] = 0,
) -> None:
    """Write the made-up example sessions, one file each."""
    names = (f"made-up-{number:05}" for number in range(fleet))
    scenarios = {name: pick_scenario(name) for name in names} or EXAMPLES
    directory.mkdir(parents=True, exist_ok=True)
    for name, scenario in scenarios.items():
        text = json.dumps(generate_session(name, scenario), indent=1)
        (directory / f"{name}.json").write_text(f"{text}\n", encoding="utf-8")


typer.run(write_examples)
