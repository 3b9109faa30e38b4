import json
from pathlib import Path

import pytest

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.session import parse_context
from tests.support.plugins import add_to_import_path

EXAMPLE = Path(__file__).parents[2] / "examples/sessions/both-protocols.json"


@pytest.fixture
def site(tmp_path):
    """An importable directory to install packages into."""
    with add_to_import_path(tmp_path / "site") as directory:
        yield directory


@pytest.fixture
def example():
    """A session in which `lead` uses both built-in protocols."""
    return json.loads(EXAMPLE.read_bytes())


@pytest.fixture
def analyze(example):
    return lambda: Pipeline.from_environment().analyze(parse_context(example))
