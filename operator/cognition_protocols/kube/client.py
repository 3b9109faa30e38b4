"""A Kubernetes API client that uses plain dicts, with its login and the liveness of its watches.

Requests use the connection and credentials of the kubernetes client, but not its typed layer:
converting to and from its models costs more than the request itself.
"""

import asyncio
import json
import logging
import os
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import yaml
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.config.incluster_config import SERVICE_HOST_ENV_NAME, SERVICE_TOKEN_FILENAME
from pydantic import Field

from cognition_protocols.base.errors import DependencyError, InputError
from cognition_protocols.base.settings import Settings
from cognition_protocols.kube.kinds import ResourceKind
from cognition_protocols.runtime.retry import OutageLogger

_REFRESH_SECONDS = 60


class ClusterSettings(Settings):
    """The connection to Kubernetes."""

    kube_strict_certificates: bool = Field(
        True,
        description="Reject a cluster whose certificates lack extensions that RFC 5280 "
        "requires. `false` still verifies the chain, the dates and the name.",
    )


class NoCluster(InputError):
    """There is no kubeconfig, and this is not a pod."""


async def load_cluster_config() -> tuple[Configuration, str]:
    """Return a configuration that refreshes its token, and the current namespace."""
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if _has_existing_file(paths):
            return await _load_kubeconfig(paths)
        if SERVICE_HOST_ENV_NAME in os.environ:
            return _load_in_cluster_config()
    except (config.ConfigException, OSError) as error:
        raise InputError(f"cannot log in to Kubernetes: {error}") from None
    except yaml.YAMLError, ValueError, TypeError, AttributeError:
        # The parser's own message quotes the file, which holds credentials.
        raise InputError(f"{paths} is not a kubeconfig; check it with kubectl") from None
    raise NoCluster(f"there is no kubeconfig at {paths}; set KUBECONFIG, or run in a pod")


def _has_existing_file(paths: str) -> bool:
    return any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep))


async def _load_kubeconfig(paths: str) -> tuple[Configuration, str]:
    configuration = Configuration()
    loader = await config.load_kube_config(  # type: ignore[no-untyped-call]
        paths, client_configuration=configuration, persist_config=False
    )
    loaded_at = time.monotonic()

    # Token files are rotated, and the tokens of exec plugins expire.
    async def refresh_token(_: Configuration) -> None:
        nonlocal loaded_at
        if time.monotonic() - loaded_at > _REFRESH_SECONDS:
            loaded_at = time.monotonic()
            await loader.load_and_set(configuration)

    configuration.refresh_api_key_hook = refresh_token  # type: ignore[assignment]
    return configuration, loader.current_context["context"].get("namespace") or "default"


def _load_in_cluster_config() -> tuple[Configuration, str]:
    configuration = Configuration()
    config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    namespace = Path(SERVICE_TOKEN_FILENAME).with_name("namespace").read_text(encoding="utf-8")
    return configuration, namespace.strip()


_MAX_MISSED_PERIODS = 4


class WatchHealth:
    """Distinguishes dead watches from idle ones.

    The server closes each watch after ``period`` seconds, so a live watch keeps reconnecting.
    """

    def __init__(self, period: int = 60, clock: Callable[[], float] = time.monotonic) -> None:
        self.period = period
        self._clock = clock
        self._heartbeat_times: dict[str, float] = {}

    def register_watch(self, watch: str) -> Callable[[], None]:
        """Start monitoring ``watch``. Return the heartbeat callback to call on each connection."""
        record_heartbeat = partial(self._record_heartbeat, watch)
        record_heartbeat()
        return record_heartbeat

    def get_liveness_error(self) -> str | None:
        for watch, heartbeat_time in self._heartbeat_times.items():
            idle_seconds = self._clock() - heartbeat_time
            if idle_seconds > self.period * _MAX_MISSED_PERIODS:
                return f"the watch of {watch} has had no heartbeat for {idle_seconds:.0f} s"
        return None

    def _record_heartbeat(self, watch: str) -> None:
        self._heartbeat_times[watch] = self._clock()


logger = logging.getLogger(__name__)

Body = dict[str, Any]

PAGE_SIZE = 250
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)
# The X509_V_ERR_ codes that only OpenSSL's strict mode gives.
_STRICT_MODE_VERIFY_CODES = (78, *range(80, 95))


class ApiError(DependencyError):
    """A request failed. It is retryable unless it is an instance of a subclass."""


class NotFound(ApiError):
    """The resource, its namespace or its CRD does not exist."""


class Conflict(ApiError):
    """The resource exists already, or a precondition does not hold."""


class Invalid(ApiError):
    """The body was rejected as invalid or too large, or a JSON patch's test failed."""


class Expired(ApiError):
    """The resource version of a list or watch is no longer in the server's history."""


_ERRORS_BY_STATUS = {
    400: Invalid,
    404: NotFound,
    409: Conflict,
    410: Expired,
    413: Invalid,
    422: Invalid,
}


def is_retryable(error: BaseException) -> bool:
    """Return whether the unchanged request can succeed later."""
    return isinstance(error, ApiError) and not isinstance(error, tuple(_ERRORS_BY_STATUS.values()))


class WatchEvent(NamedTuple):
    """An event of ``Client.watch``.

    ``LISTING`` is followed by an ``ADDED`` for each existing resource, and then by ``LISTED``.
    Both have an empty body. A known resource that does not appear between them was deleted.
    """

    type: Literal["LISTING", "LISTED", "ADDED", "MODIFIED", "DELETED"]
    body: Body


class Client:
    """A ``namespace`` of ``None`` means a cluster-scoped kind, or all namespaces."""

    def __init__(self, api: ApiClient, namespace: str) -> None:
        self.api = api
        self.server: str = api.configuration.host
        #: The namespace of the kubeconfig's context, or of the pod.
        self.namespace = namespace

    def resolve_namespaces(
        self, namespaces: Sequence[str], *, all_namespaces: bool
    ) -> Sequence[str | None]:
        """Return the namespaces that ``--namespace`` and ``--all-namespaces`` select."""
        if all_namespaces and namespaces:
            raise InputError("give either --namespace or --all-namespaces, not both")
        return [None] if all_namespaces else list(dict.fromkeys(namespaces)) or [self.namespace]

    async def create(self, kind: ResourceKind, namespace: str | None, body: Body) -> Body:
        body = {"apiVersion": kind.api_version, "kind": kind.name, **body}
        return await self._request_json("POST", kind.build_path(namespace), body)

    async def get(self, kind: ResourceKind, namespace: str | None, name: str) -> Body:
        return await self._request_json("GET", kind.build_path(namespace, name))

    async def patch(
        self, kind: ResourceKind, namespace: str | None, name: str, patch: Body | Sequence[Body]
    ) -> Body:
        """Apply ``patch``: a dict as a merge patch, and a list as a JSON patch.

        A patch that sets ``metadata.resourceVersion`` raises ``Conflict`` for any other version.
        """
        return await self._request_json("PATCH", kind.build_path(namespace, name), patch)

    async def replace_status(
        self,
        kind: ResourceKind,
        namespace: str | None,
        name: str,
        status: Body,
        *,
        resource_version: str,
    ) -> Body:
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": resource_version},
            {"op": "add", "path": "/status", "value": status},
        ]
        return await self._request_json(
            "PATCH", f"{kind.build_path(namespace, name)}/status", patch
        )

    async def delete(
        self,
        kind: ResourceKind,
        namespace: str | None,
        name: str,
        *,
        uid: str,
        resource_version: str,
    ) -> None:
        """Delete the resource. Raise ``Conflict`` if ``uid`` or ``resource_version`` differs."""
        options = {"preconditions": {"uid": uid, "resourceVersion": resource_version}}
        await self._request_json("DELETE", kind.build_path(namespace, name), options)

    async def list_pages(
        self,
        kind: ResourceKind,
        namespace: str | None,
        selector: str | None = None,
        size: int = PAGE_SIZE,
        *,
        fields: str = "",
    ) -> AsyncGenerator[Body]:
        """List resources one page at a time. Each page has its resources under ``items``."""
        query = {"limit": size, "labelSelector": selector or "", "fieldSelector": fields}
        while True:
            page = await self._request_json(
                "GET", f"{kind.build_path(namespace)}?{urlencode(query)}"
            )
            yield page
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    async def watch(
        self,
        kind: ResourceKind,
        namespace: str | None,
        selector: str | None = None,
        *,
        health: WatchHealth,
    ) -> AsyncIterator[WatchEvent]:
        """List and then watch indefinitely, reconnecting after errors.

        The connection is renewed every ``health.period`` seconds, which records a heartbeat.
        """
        seconds, record_heartbeat = health.period, health.register_watch(kind.build_path(namespace))
        version, outage = None, OutageLogger(logger, f"watching {kind.plural}")
        while True:
            record_heartbeat()
            try:
                if version is None:
                    yield WatchEvent("LISTING", {})
                    async for page in self.list_pages(kind, namespace, selector):
                        for item in page["items"]:
                            yield WatchEvent("ADDED", item)
                    version = page["metadata"]["resourceVersion"]
                    yield WatchEvent("LISTED", {})
                async for event in self._stream_events(kind, namespace, selector, version, seconds):
                    outage.record_recovery()
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        yield WatchEvent(event["type"], event["object"])
                outage.record_recovery()
            except Expired:
                version = None
            except ApiError as error:
                outage.record_failure(error)
                # Relist: a server restored from a backup would reject this version indefinitely.
                version = None
                await asyncio.sleep(1)

    async def get_auth_headers(self) -> dict[str, str]:
        """Return the Authorization header with the current token, if the login uses a token."""
        token = await self.api.configuration.get_api_key_with_prefix("BearerToken")
        return {"Authorization": token.strip()} if token else {}

    async def _stream_events(
        self,
        kind: ResourceKind,
        namespace: str | None,
        selector: str | None,
        version: str,
        seconds: int,
    ) -> AsyncIterator[Body]:
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": selector or "",
            "resourceVersion": version,
            "timeoutSeconds": seconds,
        }
        # The server closes the stream after `seconds`. A longer wait means a dead connection.
        timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=seconds + 10)
        with self._translate_errors():
            path = f"{kind.build_path(namespace)}?{urlencode(query)}"
            async with await self._send_request("GET", path, None, timeout) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise self._build_error(event["object"]["code"], event["object"]["message"])
                    yield event

    async def _request_json(self, method: str, path: str, body: object = None) -> Body:
        with self._translate_errors():
            async with await self._send_request(method, path, body, _REQUEST_TIMEOUT) as response:
                response_body: Body = json.loads(await response.read())
                return response_body

    async def _send_request(
        self, method: str, path: str, body: object, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        # The API server derives the field manager's name from the user agent.
        headers = {"User-Agent": "cognition-protocols", **await self.get_auth_headers()}
        if method == "PATCH":
            patch_type = "merge" if isinstance(body, dict) else "json"
            headers["Content-Type"] = f"application/{patch_type}-patch+json"
        rest_response = await self.api.rest_client.request(  # type: ignore[no-untyped-call]
            method, self.server + path, headers, body, _request_timeout=timeout
        )
        response: aiohttp.ClientResponse = rest_response.response
        if response.ok:
            return response
        async with response:
            is_status = response.content_type == "application/json"
            message = (await response.json()).get("message") if is_status else None
        raise self._build_error(response.status, message or f"{response.status} {response.reason}")

    def _build_error(self, code: int, message: str) -> ApiError:
        if code == 401:
            return ApiError(f"Kubernetes at {self.server} rejected the credentials; log in again")
        return _ERRORS_BY_STATUS.get(code, ApiError)(
            f"Kubernetes answered: {' '.join(message.split())}"
        )

    def _describe_certificate_error(self, error: Exception) -> str:
        hint = "check the server name and the certificate authority in the kubeconfig"
        is_strict = self.api.rest_client.ssl_context.verify_flags & ssl.VERIFY_X509_STRICT
        if is_strict and getattr(error, "verify_code", None) in _STRICT_MODE_VERIFY_CODES:
            hint = (
                "Python requires extensions that older clusters lack. Renew the "
                "cluster's certificates, or set COGNITION_PROTOCOLS_KUBE_STRICT_CERTIFICATES=false "
                "to verify them as kubectl does"
            )
        cause = getattr(error, "verify_message", error)
        return f"the certificate of Kubernetes at {self.server} is not trusted ({cause}); {hint}"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientConnectorCertificateError as error:
            raise ApiError(self._describe_certificate_error(error.certificate_error)) from error
        except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
            cause = " ".join(str(error).split()) or "timed out"
            raise ApiError(f"cannot reach Kubernetes at {self.server} ({cause})") from error


@asynccontextmanager
async def connect() -> AsyncIterator[Client]:
    """Yield a client for the kubeconfig, or else the pod's ServiceAccount. Sends no request."""
    configuration, namespace = await load_cluster_config()
    # With trust_env, aiohttp uses a thread twice per request, to look up the proxy and .netrc.
    configuration.client_session_kwargs = {"trust_env": False}
    is_strict = ClusterSettings.load().kube_strict_certificates
    configuration.disable_strict_ssl_verification = not is_strict
    server = urlsplit(configuration.host)
    if not (configuration.proxy or proxy_bypass(server.netloc)):
        configuration.proxy = getproxies().get(server.scheme)
    try:
        api = ApiClient(configuration)
    except OSError as error:
        raise InputError(f"the certificates for Kubernetes are not usable: {error}") from None
    async with api:
        yield Client(api, namespace)
