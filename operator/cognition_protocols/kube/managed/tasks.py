"""A2A tasks: analyses that a caller requests and waits for.

A task's only state is its resource, so any replica can serve it, even after a restart.
"""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Literal, Self
from uuid import uuid4

from cognition_protocols.base.errors import DependencyError, InputError
from cognition_protocols.kube.client import (
    Body,
    Client,
    Conflict,
    NotFound,
    connect,
    is_retryable,
)
from cognition_protocols.kube.conditions import READY
from cognition_protocols.kube.kinds import ANALYSES, GROUP
from cognition_protocols.kube.managed.resources import (
    CANCELED_ANNOTATION,
    SOURCE_LABEL,
    TASK_SOURCE,
    VERBS,
    TrackedResource,
    compute_digest,
    format_label_selector,
    get_cancellation_time,
)
from cognition_protocols.kube.managed.tracker import ResourceTracker
from cognition_protocols.kube.permissions import RequiredPermission, check_permissions
from cognition_protocols.kube.settings import ResourceSettings
from cognition_protocols.kube.types import Analysis, Key
from cognition_protocols.runtime.retry import OutageLogger, retry_forever
from cognition_protocols.runtime.shutdown import run_background_tasks

logger = logging.getLogger(__name__)

State = Literal["submitted", "working", "completed", "failed", "canceled"]

CONTEXT_ANNOTATION = f"{GROUP}/context"
_LABELS = {SOURCE_LABEL: TASK_SOURCE}
_TASK_NAME_PATTERN = re.compile(f"{TASK_SOURCE}-[0-9a-f]{{20}}")
# A caller is waiting. With the default of 8, a mistyped session id would fail after 8 minutes.
_BACKOFF_LIMIT = 2
_CAPACITY_TIMEOUT_SECONDS = 2


@dataclass(frozen=True, slots=True)
class TaskSnapshot:
    #: The name of the resource.
    id: str
    context_id: str
    session_id: str
    state: State
    changed_at: datetime
    #: The cause of `state`: `reason` is one CamelCase word, and `message` a sentence.
    reason: str
    message: str
    #: Whether results are stored. A failed task can have results for its other metrics.
    has_results: bool

    @classmethod
    def from_body(cls, body: Body) -> Self:
        analysis, metadata = Analysis.model_validate(body), body["metadata"]
        status, cancellation_time = analysis.status, get_cancellation_time(body)
        ready = status.get_condition(READY) if analysis.is_observed else None
        cause = (ready.reason, ready.message) if ready else ("Pending", "waiting for the operator")
        times = [
            datetime.fromisoformat(metadata["creationTimestamp"]),
            status.last_attempt_time,
            status.completion_time,
            *(condition.last_transition_time for condition in status.conditions),
        ]
        state: State
        if cancellation_time:
            state, cause = "canceled", ("Canceled", "canceled by the caller")
        elif analysis.is_finished:
            state = "completed" if status.phase == "Succeeded" else "failed"
        else:
            state = "working" if status.start_time else "submitted"
        return cls(
            id=analysis.metadata.name,
            context_id=metadata.get("annotations", {}).get(CONTEXT_ANNOTATION, metadata["uid"]),
            session_id=analysis.spec.session_id,
            state=state,
            changed_at=cancellation_time or max(filter(None, times)),
            reason=cause[0],
            message=cause[1],
            has_results=analysis.is_finished
            and not cancellation_time
            and status.protocols is not None,
        )

    @property
    def has_ended(self) -> bool:
        return self.state not in ("submitted", "working")


class TaskManager:
    """Manages tasks. Resources without the task label are ignored, whatever their name."""

    def __init__(self, client: Client, namespace: str, settings: ResourceSettings) -> None:
        self._client, self._namespace, self._settings = client, namespace, settings
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self.tracker = ResourceTracker(
            client, [namespace], _LABELS, settings, self._notify_watchers
        )

    async def start(self, message_id: str, context_id: str, session_id: str) -> TaskSnapshot:
        """Return the task for ``message_id``, creating it if it does not exist."""
        name = f"{TASK_SOURCE}-{compute_digest(message_id)}"
        spec = {"sessionId": session_id, "requestId": str(uuid4()), "backoffLimit": _BACKOFF_LIMIT}
        while not (body := await self._read_resource(name)):
            await self._wait_for_capacity()
            key = Key(self._namespace, name)
            if await self.tracker.create(key, spec, {CONTEXT_ANNOTATION: context_id}):
                logger.info("session %r is %s", session_id, key, extra={"resource": str(key)})
        if not _is_task_resource(body) or body["spec"]["sessionId"] != session_id:
            raise InputError("this messageId was used for another request; send a new one")
        return TaskSnapshot.from_body(body)

    async def get(self, task_id: str) -> TaskSnapshot | None:
        body = await self._read_task_resource(task_id)
        return TaskSnapshot.from_body(body) if body else None

    async def list_tasks(self) -> list[TaskSnapshot]:
        pages = self._client.list_pages(ANALYSES, self._namespace, format_label_selector(_LABELS))
        return [TaskSnapshot.from_body(item) async for page in pages for item in page["items"]]

    async def cancel(self, task_id: str) -> TaskSnapshot | None:
        """Cancel the task and return its new state. A task that has ended is left unchanged."""
        while body := await self._read_task_resource(task_id):
            if (task := TaskSnapshot.from_body(body)).has_ended:
                return task
            metadata = {
                # A precondition, so that a task that finishes concurrently keeps its result.
                "resourceVersion": body["metadata"]["resourceVersion"],
                "annotations": {CANCELED_ANNOTATION: datetime.now(UTC).isoformat()},
            }
            patch = {"metadata": metadata, "spec": {"suspend": True}}
            with suppress(Conflict, NotFound):
                return TaskSnapshot.from_body(
                    await self._client.patch(ANALYSES, self._namespace, task_id, patch)
                )
        return None

    async def watch_task(self, task: TaskSnapshot) -> AsyncGenerator[TaskSnapshot]:
        """Yield each new state until ``task`` ends or is deleted. Retries during an outage."""
        changed = asyncio.Event()
        watchers = self._watchers.setdefault(task.id, set())
        watchers.add(changed)
        read_task = partial(self.get, task.id)
        outage = OutageLogger(logger, f"reading task {task.id}")
        try:
            while not task.has_ended:
                # Cleared before the read, so that a change during it is not missed.
                changed.clear()
                latest = await retry_forever(read_task, is_retryable=is_retryable, outage=outage)
                if not latest:
                    return
                if latest == task:
                    await changed.wait()
                else:
                    yield (task := latest)
        finally:
            watchers.remove(changed)
            if not watchers:
                del self._watchers[task.id]

    def _notify_watchers(self, entry: TrackedResource, is_deleted: bool) -> None:
        for changed in self._watchers.get(entry.key.name, ()):
            changed.set()

    async def _wait_for_capacity(self) -> None:
        try:
            async with asyncio.timeout(_CAPACITY_TIMEOUT_SECONDS):
                await self.tracker.wait_for_capacity()
        except TimeoutError:
            limit_message = (
                f"{self.tracker.unfinished_count:,} tasks are unfinished, and the limit is "
                f"{self._settings.max_unfinished:,} (COGNITION_PROTOCOLS_MAX_UNFINISHED)"
            )
            raise DependencyError(
                f"{self.tracker.readiness_error or limit_message}; send the message again later"
            ) from None

    async def _read_task_resource(self, task_id: str) -> Body | None:
        # `task_id` becomes part of a URL, so only accept names that `start` generates.
        body = await self._read_resource(task_id) if _TASK_NAME_PATTERN.fullmatch(task_id) else None
        return body if body and _is_task_resource(body) else None

    async def _read_resource(self, name: str) -> Body | None:
        with suppress(NotFound):
            return await self._client.get(ANALYSES, self._namespace, name)
        return None


def _is_task_resource(body: Body) -> bool:
    return bool(body["metadata"].get("labels", {}).get(SOURCE_LABEL) == TASK_SOURCE)


@asynccontextmanager
async def open_task_manager(namespace: str) -> AsyncIterator[TaskManager]:
    async with connect() as client:
        await check_permissions(client, [RequiredPermission(ANALYSES, namespace, VERBS)])
        tasks = TaskManager(client, namespace, ResourceSettings.load())
        async with run_background_tasks(tasks.tracker.run()):
            yield tasks
