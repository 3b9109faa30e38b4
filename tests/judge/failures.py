"""Expected results of each kind of failure, shared by the tests of all providers."""

import json

import pytest

from cognition_protocols.base.errors import JudgeUnavailable
from cognition_protocols.sandbox.judge import Response
from tests.judge.questions import build_question

#: Pairs of (error is permanent, number of requests for two questions in one session).
TRANSIENT_ERROR, CONFIG_ERROR, PROMPT_ERROR = (False, 3), (True, 1), (True, 2)


def build_json_response(data, status=200, **headers):
    return Response(raw=json.dumps(data), status=status, headers=headers)


def assert_fails(server, service, response, expected, expected_message):
    server.respond = lambda _: response
    session = service.session()
    for text in ("first", "second"):
        with pytest.raises(JudgeUnavailable, match=expected_message) as raised:
            session.for_protocol([]).ask(build_question(text))
    assert (raised.value.permanent, len(server.requests)) == expected
    spend = session.spend
    call_counts = (spend.calls, spend.unanswered)
    assert call_counts == ((expected[1], 0) if response.status == 200 else (0, expected[1]))
