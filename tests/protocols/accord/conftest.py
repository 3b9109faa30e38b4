import json

import pytest


@pytest.fixture(scope="session")
def expected(recorded_data):
    return json.loads((recorded_data / "accord" / "expected.json").read_bytes())
