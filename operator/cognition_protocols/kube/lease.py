"""Leader election by Lease.

The kubernetes client acquires and renews the Lease. Its election loop is not used, because that
exits on a connection error, waits minutes for a hung request, and cannot release the Lease.
"""

import asyncio
import logging
import socket
import uuid
from collections.abc import Callable, Coroutine
from typing import Any

import aiohttp
from kubernetes.aio.client import ApiException, V1Lease, V1ObjectMeta
from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.leaderelectionrecord import LeaderElectionRecord
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

from cognition_protocols.kube.client import Client

logger = logging.getLogger(__name__)
# The library logs a traceback for each race that a candidate loses.
logging.getLogger("kubernetes.aio.leaderelection").setLevel(logging.CRITICAL)

Work = Callable[[], Coroutine[Any, Any, None]]

_RETRY_SECONDS = 1
_RELEASE_TIMEOUT_SECONDS = 2
_REQUEST_ERRORS = (aiohttp.ClientError, OSError, ApiException)


class _Lock(LeaseLock):
    # In kubernetes 37.0, the inherited method passes an argument that the client itself rejects.
    async def create(
        self, name: str, namespace: str, election_record: LeaderElectionRecord
    ) -> bool:
        lease = V1Lease(metadata=V1ObjectMeta(name=name), spec=self.update_lease(election_record))
        await self.api_instance.create_namespaced_lease(namespace, lease)
        return True


class Lease:
    def __init__(
        self, client: Client, namespace: str, name: str, work: Work, *, duration_seconds: int
    ) -> None:
        # The holder stops this long after its last renewal, well before a standby may take over.
        self._renew_deadline = duration_seconds * 2 // 3
        self._renew_period = self._renew_deadline / 5
        self._name = f"{namespace}/{name}"
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._lock = _Lock(name, namespace, self._identity, client.api)
        self._work = work
        config = Config(
            self._lock, duration_seconds, self._renew_deadline, _RETRY_SECONDS, work, work
        )
        self._election = LeaderElection(config)

    async def run(self) -> None:
        """Run ``work`` whenever this process holds the Lease, until cancelled."""
        while True:
            logger.info("waiting for the Lease %s", self._name)
            while not await self._try_acquire_or_renew():  # noqa: ASYNC110 (it is the server that is polled)
                await asyncio.sleep(_RETRY_SECONDS)
            logger.info("holding the Lease %s as %s", self._name, self._identity)
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._work())
                await self._renew_until_lost()
                work.cancel()
            logger.warning("lost the Lease %s, and stopped work", self._name)

    async def release(self) -> None:
        """Clear the holder after ``run``, so that a standby need not wait for the expiry."""
        lock = self._lock
        try:
            async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS):
                lease = await lock.api_instance.read_namespaced_lease(lock.name, lock.namespace)
                if lease.spec and lease.spec.holder_identity == self._identity:
                    lease.spec.holder_identity = None
                    await lock.api_instance.replace_namespaced_lease(
                        lock.name, lock.namespace, lease
                    )
        except _REQUEST_ERRORS:
            logger.warning("could not release the Lease %s; it will expire", self._name)

    async def _renew_until_lost(self) -> None:
        clock = asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(self._renew_deadline) as deadline:
                while not self._is_held_by_another():
                    await asyncio.sleep(self._renew_period)
                    request_time = clock()
                    if await self._try_acquire_or_renew():
                        deadline.reschedule(request_time + self._renew_deadline)
        except TimeoutError:
            logger.warning(
                "could not renew the Lease %s for %d s", self._name, self._renew_deadline
            )

    async def _try_acquire_or_renew(self) -> bool:
        try:
            async with asyncio.timeout(self._renew_deadline / 2):
                return await self._election.try_acquire_or_renew()
        except _REQUEST_ERRORS as error:
            logger.debug("cannot reach the Lease %s: %r", self._name, error)
            return False

    def _is_held_by_another(self) -> bool:
        record = self._election.observed_record
        return record is not None and record.holder_identity != self._identity
