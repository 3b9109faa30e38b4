"""Exports scored metrics as ``gen_ai.evaluation.result`` events, at least once each."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from http import HTTPStatus

import aiohttp
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_INFO, LogRecord

from cognition_protocols.base.errors import DependencyError
from cognition_protocols.evaluation import Scored
from cognition_protocols.intake.settings import ResultSettings
from cognition_protocols.runtime.retry import OutageLogger
from cognition_protocols.storage.interface import SpanStore
from cognition_protocols.storage.model import PendingExport
from cognition_protocols.traces.spans.assembly import EVALUATION_EVENT, PROTOCOL_ATTRIBUTE

logger = logging.getLogger(__name__)

_SERVICE_NAME = "cognition-protocols"
_BATCH_SIZE = 20
_SEND_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 2
_MAX_EXPLANATION_LENGTH = 2000
#: Statuses that reject the events themselves. Any other may succeed once a setting is corrected.
_NON_RETRYABLE_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


async def send_results(store: SpanStore, settings: ResultSettings) -> None:
    outage = OutageLogger(logger, "sending results")
    headers = settings.headers | {"Content-Type": "application/x-protobuf"}
    timeout = aiohttp.ClientTimeout(total=_SEND_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, trust_env=True) as http:
        while True:
            try:
                while exports := await store.lease_pending_exports(
                    _BATCH_SIZE, 3 * _SEND_TIMEOUT_SECONDS
                ):
                    error_message = await _post_events(
                        http, f"{settings.results_endpoint}/v1/logs", exports
                    )
                    await store.finish_exports(exports, _RETRY_SECONDS if error_message else None)
                    if error_message:
                        raise DependencyError(error_message)
                    outage.record_recovery()
            except DependencyError as error:
                outage.record_failure(error)
            await asyncio.sleep(_RETRY_SECONDS if outage.is_failing else 1)


async def _post_events(
    http: aiohttp.ClientSession, url: str, exports: Sequence[PendingExport]
) -> str | None:
    """Send the events of ``exports``. Return an error message if they must be sent again."""
    if not (events := [event for export in exports for event in _build_events(export)]):
        return None
    request = ExportLogsServiceRequest()
    batch = request.resource_logs.add(
        resource={"attributes": _to_key_values({"service.name": _SERVICE_NAME})}
    )
    batch.scope_logs.add(scope={"name": _SERVICE_NAME}, log_records=events)
    try:
        # A redirect would send the headers, which hold credentials, to another host.
        async with http.post(
            url, data=request.SerializeToString(), allow_redirects=False
        ) as response:
            status = response.status
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"cannot reach {url} ({type(error).__name__})"
    if status in _NON_RETRYABLE_STATUSES:
        logger.warning("%s returned status %d; dropping %d results", url, status, len(events))
    return (
        None
        if status // 100 == 2 or status in _NON_RETRYABLE_STATUSES
        else f"{url} returned status {status}"
    )


def _build_events(export: PendingExport) -> Iterator[LogRecord]:
    trace, span = map(bytes.fromhex, export.anchor)
    for metric in export.protocol.metrics:
        if isinstance(metric, Scored):
            attributes: dict[str, str | float] = {
                # For back ends that do not yet read the record's own field.
                "event.name": EVALUATION_EVENT,
                "gen_ai.evaluation.name": metric.name,
                "gen_ai.evaluation.score.value": metric.value,
                "gen_ai.evaluation.explanation": metric.reasoning[:_MAX_EXPLANATION_LENGTH],
                "session.id": export.session_id,
                PROTOCOL_ATTRIBUTE: export.protocol.name,
            }
            yield LogRecord(
                time_unix_nano=export.read_at,
                observed_time_unix_nano=export.read_at,
                severity_number=SEVERITY_NUMBER_INFO,
                event_name=EVALUATION_EVENT,
                trace_id=trace,
                span_id=span,
                attributes=_to_key_values(attributes),
            )


def _to_key_values(attributes: dict[str, str | float]) -> list[KeyValue]:
    def to_any_value(value: str | float) -> AnyValue:
        if isinstance(value, str):
            return AnyValue(string_value=value)
        return AnyValue(double_value=value)

    return [KeyValue(key=name, value=to_any_value(value)) for name, value in attributes.items()]
