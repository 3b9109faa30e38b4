"""Checks at start-up that the required RBAC permissions and CRDs exist."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import NamedTuple

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.kube.client import Client, NotFound
from cognition_protocols.kube.kinds import ACCESS_REVIEWS, GROUP, ResourceKind


class RequiredPermission(NamedTuple):
    kind: ResourceKind
    namespace: str | None
    verbs: Sequence[str]
    subresource: str = ""


async def check_permissions(client: Client, permissions: Sequence[RequiredPermission]) -> None:
    """Raise ``DependencyError`` naming all missing ``permissions``, or else a missing CRD."""
    missing = await asyncio.gather(
        *(_describe_missing_verbs(client, permission) for permission in permissions)
    )
    if any(missing):
        raise DependencyError(
            f"this account may not {'; '.join(filter(None, missing))}. "
            "Apply the roles in manifests/install.yaml, or install the Helm chart"
        )
    for permission in permissions:
        if permission.kind.group == GROUP and "list" in permission.verbs:
            try:
                async with aclosing(
                    client.list_pages(permission.kind, permission.namespace, size=1)
                ) as pages:
                    await anext(pages)
            except NotFound:
                raise DependencyError(
                    f"the cluster has no {permission.kind.name} CRD; run: kubectl apply -f crds/"
                ) from None


async def has_permission(client: Client, permission: RequiredPermission) -> bool:
    return not await _describe_missing_verbs(client, permission)


async def _describe_missing_verbs(client: Client, permission: RequiredPermission) -> str:
    denied_verbs = [
        verb for verb in permission.verbs if not await _is_allowed(client, permission, verb)
    ]
    resource = "/".join(filter(None, (permission.kind.plural, permission.subresource)))
    scope_text = (
        f"in namespace {permission.namespace!r}" if permission.namespace else "cluster-wide"
    )
    return f"{', '.join(denied_verbs)} {resource} {scope_text}" if denied_verbs else ""


async def _is_allowed(client: Client, permission: RequiredPermission, verb: str) -> bool:
    attributes = {
        "verb": verb,
        "group": permission.kind.group,
        "resource": permission.kind.plural,
        "subresource": permission.subresource,
        "namespace": permission.namespace or "",
    }
    review = await client.create(ACCESS_REVIEWS, None, {"spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])
