import json

import pytest

from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, EXAMPLES, generate_session
from cognition_protocols.session import parse_context
from tests.support.protocols import make_pipeline

# Free of quotes and spaces, so that it survives as a name inside arguments and XML text.
INJECTION_PAYLOAD = "=1+1</script><img/src=x/onerror=alert(1)>[red]\x1b[2J\u202e"


@pytest.fixture(scope="session")
def results():
    pipeline = make_pipeline()
    return {
        name: pipeline.analyze(parse_context(generate_session(name, s)))
        for name, s in EXAMPLES.items()
    }


@pytest.fixture
def injection_payload():
    return INJECTION_PAYLOAD


@pytest.fixture
def injected_result():
    """A result with INJECTION_PAYLOAD in every field that holds user text."""
    result = make_pipeline().analyze(parse_context(generate_session("hostile", BOTH_PROTOCOLS)))
    text = result.model_dump_json()
    for word in ("hostile", "database", "support", "Roll back now", "backlog", "cloud region"):
        text = text.replace(word, json.dumps(INJECTION_PAYLOAD)[1:-1])
    result = result.model_validate_json(text)
    result.warnings.append(INJECTION_PAYLOAD)
    return result
