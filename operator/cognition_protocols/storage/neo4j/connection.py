"""Runs transactions on Neo4j, and translates the driver's errors."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import neo4j
from neo4j import AsyncGraphDatabase, AsyncSession, AsyncTransaction
from neo4j.exceptions import (
    AuthError,
    ConfigurationError,
    DriverError,
    Neo4jError,
    NotALeader,
    TransientError,
)
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from cognition_protocols.base.errors import DependencyError, GraphUnavailable, InputError
from cognition_protocols.storage.neo4j.schema import ensure_schema
from cognition_protocols.storage.neo4j.settings import GraphSettings

# The driver logs each failed connection, and the error that we raise says the same.
logging.getLogger("neo4j").setLevel(logging.CRITICAL)

_AUTHENTICATION_ERROR_CODES = (
    "Neo.ClientError.Security.AuthenticationRateLimit",
    "Neo.ClientError.Security.CredentialsExpired",
)
_READ_ONLY_ERROR_CODES = (
    "Neo.ClientError.General.WriteOnReadOnlyAccessDatabase",
    "Neo.ClientError.General.ForbiddenOnReadOnlyDatabase",
)


class Connection:
    """Entering it creates the schema. If the server is down, the first transaction does instead."""

    def __init__(self, settings: GraphSettings) -> None:
        self._address, self._database = settings.address, settings.database
        self._check_seconds = settings.graph_check_seconds
        try:
            self._driver = AsyncGraphDatabase.driver(
                self._address,
                auth=settings.credentials,
                connection_timeout=10,
                connection_acquisition_timeout=30,
                notifications_min_severity="OFF",
                telemetry_disabled=True,
            )
        except (ConfigurationError, ValueError) as error:
            raise InputError(f"NEO4J_URI is not usable: {error}") from None
        self._has_schema = False
        self._schema_lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        with suppress(GraphUnavailable), self._translate_errors():
            await self._ensure_schema()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._driver.close()

    async def check(self, *, writable: bool = False) -> str:
        """Describe the server without changing it. With ``writable``, also test a write.

        Rejected credentials, or a follower's address, raise a permanent error, so that a process
        fails at start-up. In ``transact`` they are transient, so that work waits for a password
        rotation or a leader election.
        """
        try:
            async with asyncio.timeout(self._check_seconds):
                with self._translate_errors(is_rejection_permanent=True):
                    server = await self._fetch_server_agent()
                    write_note = await self._test_write() if writable else ""
        except TimeoutError:
            raise GraphUnavailable(
                f"Neo4j at {self._address} did not answer within {self._check_seconds:g} s"
            ) from None
        return f"{server} at {self._address}, database {self._database}{write_note}"

    async def _fetch_server_agent(self) -> str:
        # The driver's `verify_connectivity` would require the user's home database.
        async with self._open_session() as session:
            return (await (await session.run("RETURN 1")).consume()).server.agent

    async def _test_write(self) -> str:
        """Roll back a write, which only a writable leader accepts. Return a note if forbidden."""
        try:
            async with self._open_session() as session, await session.begin_transaction() as tx:
                await fetch_rows(tx, "CREATE (:CognitionDetection)")
                await tx.rollback()
        except Neo4jError as error:
            if error.code != "Neo.ClientError.Security.Forbidden":
                raise
            return "; this user may not write reports"
        return ""

    async def transact[T](self, work: Callable[[AsyncTransaction], Awaitable[T]]) -> T:
        """Run ``work`` in one transaction.

        It is retried after a deadlock or a stale connection; the caller handles longer outages. The
        driver's own retries would wait a second each time.
        """
        retrying = AsyncRetrying(
            retry=retry_if_exception(_is_transient),
            stop=stop_after_attempt(5),
            wait=wait_random_exponential(0.02),
            reraise=True,
        )

        async def run_attempt() -> T:
            await self._ensure_schema()
            # Reads use the leader too: a lagging follower's old content would get a new read time.
            async with self._open_session() as session, await session.begin_transaction() as tx:
                return await work(tx)

        with self._translate_errors():
            return await retrying(run_attempt)

    async def query(self, statement: str, **parameters: Any) -> list[neo4j.Record]:
        return await self.transact(lambda tx: fetch_rows(tx, statement, **parameters))

    def _open_session(self) -> AsyncSession:
        return self._driver.session(database=self._database)

    async def _ensure_schema(self) -> None:
        if self._has_schema:
            return
        # Connect before taking the lock, or each waiter would wait for the others' timeouts.
        await self._fetch_server_agent()
        async with self._schema_lock, self._open_session() as session:
            if not self._has_schema:
                await ensure_schema(session)
                self._has_schema = True

    @contextmanager
    def _translate_errors(self, *, is_rejection_permanent: bool = False) -> Iterator[None]:
        try:
            yield
        except Neo4jError as error:
            if isinstance(error, AuthError) or error.code in _AUTHENTICATION_ERROR_CODES:
                auth_error = GraphUnavailable(
                    f"Neo4j at {self._address} rejected the credentials; "
                    "set NEO4J_AUTH, or NEO4J_USERNAME and NEO4J_PASSWORD"
                )
                auth_error.permanent = is_rejection_permanent
                raise auth_error from None
            cause = " ".join(str(error.message).split())
            if error.code == "Neo.ClientError.Database.DatabaseNotFound":
                raise GraphUnavailable(
                    f"Neo4j at {self._address} has no database {self._database!r}; "
                    "check NEO4J_DATABASE"
                ) from error
            if isinstance(error, NotALeader) and self._address.startswith("bolt"):
                follower_error = GraphUnavailable(
                    f"Neo4j at {self._address} is not the cluster's leader, and does not accept "
                    f"writes; set NEO4J_URI to {self._address.replace('bolt', 'neo4j', 1)}"
                )
                follower_error.permanent = is_rejection_permanent
                raise follower_error from error
            if error.code in _READ_ONLY_ERROR_CODES:
                raise GraphUnavailable(
                    f"database {self._database!r} of Neo4j at {self._address} is read-only; "
                    "make it writable, or check NEO4J_URI and NEO4J_DATABASE"
                ) from error
            if _is_transient(error):
                raise GraphUnavailable(f"Neo4j at {self._address} is not ready: {cause}") from error
            raise DependencyError(f"Neo4j refused a statement: {cause}") from error
        except (DriverError, OSError) as error:
            raise GraphUnavailable(
                f"cannot reach Neo4j at {self._address} ({_format_root_cause(error)}); check "
                "that it is running, and that NEO4J_URI is correct"
            ) from error


async def fetch_rows(tx: AsyncTransaction, statement: str, **parameters: Any) -> list[neo4j.Record]:
    return [row async for row in await tx.run(statement, parameters)]


def _format_root_cause(error: BaseException) -> str:
    """Return the message of the innermost error, without the driver's wrapping."""
    while inner := error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__:
        error = inner
    if isinstance(error, Neo4jError):
        return " ".join(str(error.message).split())
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return str(error).partition("\n")[0] or "timed out"


def _is_transient(error: BaseException) -> bool:
    # Neo4j classifies out-of-memory errors as transient, but a retry would fail in the same way.
    if isinstance(error, TransientError) and "Memory" in error.code:
        return False
    # Another transaction deleted a node that this transaction had matched.
    if isinstance(error, Neo4jError) and error.code == "Neo.ClientError.Statement.EntityNotFound":
        return True
    return isinstance(error, Neo4jError | DriverError) and error.is_retryable()
