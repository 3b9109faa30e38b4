"""A duplicate message arrives at each point in the lifecycle of its resource.

The bridge's components run in this process, so that a test can act between two API requests.
"""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from uuid import uuid4

import pytest

from cognition_protocols.kube.client import Invalid, connect
from cognition_protocols.kube.kinds import ANALYSES
from cognition_protocols.kube.managed.resources import UNANSWERED_ANNOTATION
from cognition_protocols.kube.managed.tracker import ResourceTracker
from cognition_protocols.kube.settings import ResourceSettings
from cognition_protocols.messaging.bridge import ReplyPublisher, Submitter, build_bridge_labels
from cognition_protocols.messaging.broker import Broker
from cognition_protocols.messaging.consumer import Postponed
from cognition_protocols.messaging.messages import Job, QueueMessage
from cognition_protocols.messaging.outbox import Outbox
from cognition_protocols.messaging.settings import (
    BrokerSettings,
    Queues,
    QueueSettings,
)
from cognition_protocols.runtime.shutdown import run_background_tasks
from tests.support.kube import list_analyses, write_final_status
from tests.support.waiting import wait_until


class InProcessBridge:
    def __init__(self, cluster, namespace, queues):
        self.cluster, self.namespace, self.queues = cluster, namespace, queues
        self.runs = []

    @asynccontextmanager
    async def running(self, **limits):
        queue = self.queues.input
        async with connect() as self.client, Broker(BrokerSettings.load()) as broker:
            answers = ReplyPublisher(Outbox(broker, Queues(queue, [], self.queues.feedback)))
            labels, settings = build_bridge_labels(queue), ResourceSettings(**limits)
            self.tracker = ResourceTracker(
                self.client, [self.namespace], labels, settings, answers.handle_event
            )
            self.intake = Submitter(self.tracker, self.namespace, queue, QueueSettings())
            async with run_background_tasks(
                self.tracker.run(), answers.run(self.tracker, asyncio.Event())
            ):
                await self.intake.wait_for_capacity()
                yield

    def inject_before(self, request, action):
        """Run `action` before the next call of method `request`. Return an event set after it."""
        completed, original_method = asyncio.Event(), getattr(self.client, request)

        async def intercept(*args, **options):
            setattr(self.client, request, original_method)
            await action()
            try:
                return await original_method(*args, **options)
            finally:
                completed.set()

        setattr(self.client, request, intercept)
        return completed

    async def deliver_message(self, run_id=None):
        message_run_id = run_id or str(uuid4())
        await self.intake.handle(Job(QueueMessage("s1"), b'{"session_id": "s1"}', message_run_id))
        if not run_id:
            self.runs.append(message_run_id)

    def resource(self):
        (analysis,) = list_analyses(self.cluster, self.namespace)
        return analysis

    async def finish(self):
        write_final_status(self.cluster, self.resource())

    async def delete(self):
        self.cluster.kubectl("delete", "pa", "--all", "-n", self.namespace, "--wait=false")

    async def wait_for_reply(self):
        def is_marked():
            return UNANSWERED_ANNOTATION not in self.resource()["metadata"]["annotations"]

        await asyncio.to_thread(wait_until, is_marked)

    async def assert_rerun_with_one_reply_per_message(self):
        resource = self.resource()
        assert resource["spec"]["requestId"] == self.runs[-1]
        observed = resource.get("status", {}).get("observedGeneration")
        assert observed != resource["metadata"]["generation"]
        await self.finish()
        await asyncio.to_thread(wait_until, lambda: self.tracker.unfinished_count == 0)
        feedback = self.queues.take_json(self.queues.feedback)
        assert sorted((event["workflow_id"], event["event"]) for event in feedback) == sorted(
            (run_id, "complete") for run_id in self.runs
        )
        assert self.queues.count_messages(self.queues.dead) == 0


@pytest.fixture
def bridge(cluster, namespace, queues, monkeypatch):
    for name, value in (cluster.env | queues.env).items():
        monkeypatch.setenv(name, value)
    return InProcessBridge(cluster, namespace, queues)


async def test_a_duplicate_while_the_analysis_runs(bridge):
    async with bridge.running():
        await asyncio.gather(*(bridge.deliver_message() for _ in range(8)))
        await bridge.deliver_message()
        await bridge.assert_rerun_with_one_reply_per_message()


async def test_a_duplicate_after_the_reply(bridge):
    async with bridge.running():
        await bridge.deliver_message()
        await bridge.finish()
        await bridge.wait_for_reply()
        await bridge.deliver_message()
        await bridge.assert_rerun_with_one_reply_per_message()


@pytest.mark.parametrize("request_", ["get", "patch"], ids=["being read", "being marked"])
async def test_a_duplicate_during_the_reply(bridge, request_):
    async with bridge.running():
        await bridge.deliver_message()
        raced = bridge.inject_before(request_, bridge.deliver_message)
        await bridge.finish()
        await raced.wait()
        await bridge.assert_rerun_with_one_reply_per_message()


async def test_a_duplicate_just_before_cleanup(bridge):
    async with bridge.running(keep_succeeded=0):
        await bridge.deliver_message()
        raced = bridge.inject_before("delete", bridge.deliver_message)
        await bridge.finish()
        await raced.wait()
        await bridge.assert_rerun_with_one_reply_per_message()


@pytest.mark.parametrize("request_", ["get", "patch"])
async def test_a_duplicate_during_deletion(bridge, request_):
    async with bridge.running():
        await bridge.deliver_message()
        await bridge.finish()
        await bridge.wait_for_reply()
        raced = bridge.inject_before(request_, bridge.delete)
        await bridge.deliver_message()
        assert raced.is_set()
        await bridge.assert_rerun_with_one_reply_per_message()


async def test_a_retried_write_is_not_a_duplicate(bridge):
    async with bridge.running():
        await bridge.deliver_message()
        await bridge.deliver_message(bridge.runs[0])
        assert bridge.resource()["metadata"]["generation"] == 1
        await bridge.assert_rerun_with_one_reply_per_message()


async def test_a_finalizer_postpones_a_duplicate_and_the_unfinished_count_recovers(bridge):
    async with bridge.running():
        await bridge.deliver_message()
        key = (bridge.namespace, bridge.resource()["metadata"]["name"])
        await bridge.client.patch(ANALYSES, *key, {"metadata": {"finalizers": ["example.com/x"]}})
        await bridge.delete()
        with pytest.raises(Postponed, match="being deleted"):
            await bridge.deliver_message()
        await asyncio.to_thread(wait_until, lambda: bridge.tracker.unfinished_count == 0)
        await bridge.client.patch(ANALYSES, *key, {"metadata": {"finalizers": None}})


async def test_duplicates_beyond_the_limit_are_postponed(bridge):
    async with bridge.running():
        for _ in range(100):
            await bridge.deliver_message()
        with pytest.raises(Postponed, match="100 messages are already waiting"):
            await bridge.deliver_message()
        await bridge.assert_rerun_with_one_reply_per_message()


@pytest.fixture
def deny_updates(bridge):
    """Return a function that makes the API server answer 422 to updates in the namespace."""
    api_version, metadata = "admissionregistration.k8s.io/v1", {"name": bridge.namespace}
    rule = {"apiGroups": [ANALYSES.group], "apiVersions": ["*"], "resources": [ANALYSES.plural]}
    policy_spec = {
        "matchConstraints": {"resourceRules": [rule | {"operations": ["UPDATE"]}]},
        "validations": [{"expression": f"object.metadata.namespace != '{bridge.namespace}'"}],
    }
    specs = {
        "ValidatingAdmissionPolicy": policy_spec,
        "ValidatingAdmissionPolicyBinding": {
            "policyName": bridge.namespace,
            "validationActions": ["Deny"],
        },
    }
    items = [
        {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}
        for kind, spec in specs.items()
    ]
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})

    async def apply_policy():
        bridge.cluster.kubectl("apply", "-f", "-", input=manifest)
        key = (bridge.namespace, bridge.resource()["metadata"]["name"])
        with suppress(Invalid):
            while True:  # The API server loads policies asynchronously.
                await bridge.client.patch(ANALYSES, *key, {"metadata": {"labels": {"probe": "1"}}})
                await asyncio.sleep(0.1)

    yield apply_policy
    bridge.cluster.kubectl("delete", "--ignore-not-found", "-f", "-", input=manifest)


async def test_a_rejected_patch_is_not_retried_and_the_reply_is_not_repeated(
    bridge, deny_updates, caplog
):
    async with bridge.running(keep_succeeded=0):
        await bridge.deliver_message()
        await deny_updates()
        await bridge.finish()
        await asyncio.to_thread(
            wait_until, lambda: not list_analyses(bridge.cluster, bridge.namespace)
        )
        # The second message has the same key, so its reply is published after any repeated one.
        await bridge.deliver_message()
        await bridge.assert_rerun_with_one_reply_per_message()
    assert caplog.text.count("cannot remove the annotation") == 2
