from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from cognition_protocols.kube.managed.resources import TrackedResource
from cognition_protocols.kube.managed.tracker import select_expired
from cognition_protocols.kube.settings import ResourceSettings
from cognition_protocols.kube.types import Key

NOW = datetime(2026, 11, 30, tzinfo=UTC)
FAILED = ("BackoffLimitExceeded", "")


def make_resource(age, **overrides):
    succeeded = TrackedResource(
        key=Key("default", str(age)),
        uid="u",
        resource_version="1",
        request_id=None,
        is_deleting=False,
        is_finished=True,
        completed_at=NOW - age,
        failure=None,
        pending_run_ids=(),
        message="",
    )
    return replace(succeeded, **overrides)


@pytest.mark.parametrize(
    ("resource", "is_expired"),
    [
        (make_resource(timedelta(minutes=59)), False),
        (make_resource(timedelta(minutes=61)), True),
        (make_resource(timedelta(days=6), failure=FAILED), False),
        (make_resource(timedelta(days=8), failure=FAILED), True),
        (make_resource(timedelta(days=99), pending_run_ids=("run",)), False),
        (make_resource(timedelta(days=99), is_finished=False), False),
    ],
)
def test_a_resource_expires_after_its_reply_and_retention_period(resource, is_expired):
    assert select_expired([resource], ResourceSettings(), NOW) == [resource] * is_expired


def test_only_the_newest_succeeded_resources_are_kept():
    succeeded = [make_resource(timedelta(milliseconds=age)) for age in reversed(range(5002))]
    failed = make_resource(timedelta(0), failure=FAILED)
    assert set(select_expired([failed, *succeeded], ResourceSettings(), NOW)) == set(succeeded[:2])


def test_only_the_newest_failed_resources_are_kept():
    failed = [make_resource(timedelta(seconds=age), failure=FAILED) for age in (4, 1, 3, 2)]
    others = [
        make_resource(timedelta(seconds=9)),
        make_resource(timedelta(0), failure=FAILED, pending_run_ids=("run",)),
    ]
    expired_resources = select_expired([*failed, *others], ResourceSettings(keep_failed=2), NOW)
    assert set(expired_resources) == {failed[0], failed[2]}
