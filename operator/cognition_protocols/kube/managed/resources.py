"""Names, labels and parses the ProtocolAnalysis resources, and finds them by session id."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self
from uuid import uuid4

from cognition_protocols.kube.client import Body, Client, Conflict, Invalid, NotFound
from cognition_protocols.kube.conditions import (
    BACKOFF_LIMIT_EXCEEDED,
    READY,
    STALLED,
    format_backoff_limit_detail,
)
from cognition_protocols.kube.kinds import ANALYSES, GROUP
from cognition_protocols.kube.permissions import RequiredPermission, has_permission
from cognition_protocols.kube.types import Analysis, AnalysisStatus, Key

#: The RBAC verbs on analyses that the bridge, the intake, ``backfill`` and ``serve`` need.
VERBS = ("create", "get", "list", "watch", "patch", "delete")

#: ``bridge``, ``intake``, ``backfill`` or ``a2a``.
SOURCE_LABEL = f"{GROUP}/source"
TASK_SOURCE = "a2a"
#: A digest of the input queue's name, so that bridges of several queues can share a namespace.
QUEUE_LABEL = f"{GROUP}/queue"
MESSAGE_ANNOTATION = f"{GROUP}/message"
#: The run ids of the messages that still wait for their output or dead letter.
UNANSWERED_ANNOTATION = f"{GROUP}/unanswered"
#: When a task was canceled. This distinguishes cancellation from a resumable suspension.
CANCELED_ANNOTATION = f"{GROUP}/canceled"


def compute_digest(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def build_resource_name(session_id: str, *identity: str | None) -> str:
    """Return a resource name: a readable prefix of ``session_id``, and a unique digest."""
    readable = re.sub("[^a-z0-9]+", "-", session_id.lower())[:40].strip("-")
    return f"{readable or 'session'}-{compute_digest(session_id, *identity)}"


def format_label_selector(labels: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in labels.items())


def get_cancellation_time(body: Body) -> datetime | None:
    with suppress(KeyError, ValueError):
        time = datetime.fromisoformat(body["metadata"]["annotations"][CANCELED_ANNOTATION])
        return time.astimezone(UTC) if body["spec"]["suspend"] else None
    return None


@dataclass(frozen=True, slots=True)
class TrackedResource:
    """The cached state of a resource. It is minimal, because there are thousands."""

    key: Key
    uid: str
    resource_version: str
    request_id: str | None
    is_deleting: bool
    is_finished: bool
    completed_at: datetime | None
    #: The reason and message, if the analysis failed permanently.
    failure: tuple[str, str] | None
    pending_run_ids: tuple[str, ...]
    #: Empty once every message is answered.
    message: str

    @classmethod
    def from_body(cls, body: Body) -> Self:
        analysis = Analysis.model_validate(body)
        annotations = body["metadata"].get("annotations", {})
        pending_run_ids = tuple(annotations.get(UNANSWERED_ANNOTATION, "").split())
        has_failed = analysis.is_finished and analysis.status.phase == "Failed"
        cancellation_time = get_cancellation_time(body)
        return cls(
            key=analysis.key,
            uid=analysis.metadata.uid,
            resource_version=analysis.metadata.resource_version,
            request_id=analysis.spec.request_id,
            is_deleting=analysis.metadata.deletion_timestamp is not None,
            is_finished=analysis.is_finished or bool(cancellation_time),
            completed_at=cancellation_time or analysis.status.completion_time,
            failure=_get_failure(analysis.status) if has_failed else None,
            pending_run_ids=pending_run_ids,
            message=annotations.get(MESSAGE_ANNOTATION, "") if pending_run_ids else "",
        )

    @property
    def is_deletable(self) -> bool:
        """Whether the analysis has finished and all its replies were published."""
        return self.is_finished and not self.pending_run_ids


def _get_failure(status: AnalysisStatus) -> tuple[str, str]:
    stalled, ready = status.get_condition(STALLED), status.get_condition(READY)
    if not stalled:
        return "Failed", "no reason given"
    if stalled.reason == BACKOFF_LIMIT_EXCEEDED and ready:
        # The dead letter outlives the resource, so it must include the cause.
        return stalled.reason, format_backoff_limit_detail(
            status.attempts, ready.reason, ready.message
        )
    return stalled.reason, stalled.message


#: Namespaces; ``None`` stands for all.
Scope = Sequence[str | None]

RERUN_VERBS = ("list", "patch")
DELETE_VERBS = ("list", "patch", "delete")
#: The server scans every resource per field selector, so above this count one list is cheaper.
_MAX_FIELD_SELECTORS = 5
_SELECTOR_ESCAPES = str.maketrans({character: f"\\{character}" for character in "\\,="})


async def find_widest_scope(
    client: Client, verbs: Sequence[str], fallback: str | None = None
) -> Scope:
    """Return all namespaces if ``verbs`` are permitted cluster-wide, and otherwise ``fallback``.

    All namespaces share one graph, so a session can have analyses in any of them.
    """
    is_cluster_wide = await has_permission(client, RequiredPermission(ANALYSES, None, verbs))
    return [None if is_cluster_wide else fallback or client.namespace]


async def find_analyses(
    client: Client, scope: Scope, session_ids: Collection[str] | None
) -> dict[str, list[Key]]:
    """Return the keys of analyses by session id. ``session_ids=None`` selects all sessions."""
    if session_ids is not None and len(session_ids) <= _MAX_FIELD_SELECTORS:
        # Kubernetes before 1.31, or the CRD of an earlier release, has no selectable fields.
        with suppress(Invalid):
            selectors = [
                f"spec.sessionId={session_id.translate(_SELECTOR_ESCAPES)}"
                for session_id in session_ids
            ]
            return await _list_keys_by_session(client, scope, selectors)
    keys_by_session = await _list_keys_by_session(client, scope, [""])
    return {
        session_id: keys
        for session_id, keys in keys_by_session.items()
        if session_ids is None or session_id in session_ids
    }


async def rerun_analyses(client: Client, keys: Iterable[Key]) -> None:
    """Restart the analyses, including running ones, which may have read an outdated session."""
    for key in keys:
        with suppress(NotFound):
            await client.patch(ANALYSES, *key, {"spec": {"requestId": str(uuid4())}})


async def delete_analysis(client: Client, key: Key) -> None:
    """Delete the analysis in any state, without a reply, which would be a new dead letter."""
    clear_annotation = {"metadata": {"annotations": {UNANSWERED_ANNOTATION: None}}}
    with suppress(NotFound):
        while True:
            metadata = (await client.patch(ANALYSES, *key, clear_annotation))["metadata"]
            with suppress(Conflict):
                uid, version = metadata["uid"], metadata["resourceVersion"]
                return await client.delete(ANALYSES, *key, uid=uid, resource_version=version)


async def _list_keys_by_session(
    client: Client, scope: Scope, selectors: list[str]
) -> dict[str, list[Key]]:
    keys_by_session: dict[str, list[Key]] = {}
    for namespace in dict.fromkeys(scope):
        for field_selector in selectors:
            async for page in client.list_pages(ANALYSES, namespace, "", fields=field_selector):
                for item in page["items"]:
                    key = Key(item["metadata"]["namespace"], item["metadata"]["name"])
                    keys_by_session.setdefault(item["spec"]["sessionId"], []).append(key)
    return keys_by_session
