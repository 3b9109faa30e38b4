"""What the bridge reads from the statuses that the operator writes."""

from datetime import UTC, datetime

import pytest

from cognition_protocols.base.errors import AttemptError
from cognition_protocols.kube import status
from cognition_protocols.kube.controller import to_body
from cognition_protocols.kube.managed.resources import TrackedResource
from cognition_protocols.kube.types import Analysis


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (
            AttemptError("SessionNotFound", "it is not there"),
            ("BackoffLimitExceeded", "attempt 1 was the last: SessionNotFound: it is not there"),
        ),
        (
            AttemptError("SessionTooLarge", "raise the limit", permanent=True),
            ("SessionTooLarge", "raise the limit"),
        ),
    ],
)
def test_a_dead_letter_gets_the_cause_of_the_failure(error, expected):
    now = datetime.now(UTC)
    body = {
        "metadata": {"name": "a", "uid": "u", "generation": 1, "resourceVersion": "1"},
        "spec": {"sessionId": "s", "backoffLimit": 0},
    }
    body["status"] = to_body(status.build_running_status(Analysis.model_validate(body), now))
    body["status"] = to_body(
        status.build_outcome_status(Analysis.model_validate(body), error, now, jitter=0)
    )
    assert TrackedResource.from_body(body).failure == expected
