"""How every store serialises results, merges those of racing runs, and warns about old ones."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import TypeAdapter

from cognition_protocols.analysis.store import Detection
from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.evaluation import Failed, Verdict
from cognition_protocols.results.model import ProtocolResult, SessionResult
from cognition_protocols.storage.upgrades import upgrade_result

VERDICTS_ADAPTER = TypeAdapter(list[Verdict])


def dump_detection(result: SessionResult) -> str:
    return result.model_dump_json(exclude={"protocols_enabled", "protocols_activated"})


def dump_evaluation(protocol: ProtocolResult) -> str:
    return protocol.model_dump_json(
        include={"name", "summary", "finished", "metrics", "details", "rules", "counts", "revision"}
    )


class MergedDetection(NamedTuple):
    result: SessionResult
    #: The newest read time, and that of each protocol, to store for the next merge.
    read_at: int
    read_times_json: str
    #: The protocols whose finding comes from the new detection.
    updated_protocols: set[str]

    def merge_names(self, previous: Iterable[str] | None, current: Iterable[str]) -> list[str]:
        """Take the updated protocols from ``current``, and the others from ``previous``."""
        retained = set(previous or ()) - self.updated_protocols
        return sorted(retained | self.updated_protocols.intersection(current))


def merge_detection(
    detection: Detection,
    read_at: int,
    stored_result_json: str | None,
    stored_read_at: int | None,
    stored_read_times_json: str | None,
) -> MergedDetection | None:
    """Merge ``detection`` with the stored one. Return None if all of the stored one is newer."""
    # Each protocol has its own read time, because racing runs need not have the same detectors.
    read_times: dict[str, int] = json.loads(stored_read_times_json or "{}")
    updated_protocols = {name for name in detection.checked if read_times.get(name, 0) <= read_at}
    newest_read_at = max(read_at, stored_read_at or 0)
    if not updated_protocols and newest_read_at > read_at:
        return None
    latest = detection.result
    protocols = [item for item in latest.protocols if item.name in updated_protocols]
    revisions = {name: item for name, item in latest.revisions.items() if name in updated_protocols}
    if stored_result_json:
        previous = upgrade_result(SessionResult.model_validate_json(stored_result_json))
        protocols += [item for item in previous.protocols if item.name not in updated_protocols]
        revisions |= {
            name: item for name, item in previous.revisions.items() if name not in updated_protocols
        }
        if newest_read_at > read_at:
            latest = previous
        elif detection.is_partial:
            failures = [
                item for item in previous.failures if item.protocol not in detection.checked
            ]
            latest = latest.model_copy(update={"failures": failures})
    return MergedDetection(
        latest.model_copy(update={"protocols": protocols, "revisions": revisions}),
        newest_read_at,
        json.dumps(read_times | dict.fromkeys(updated_protocols, read_at)),
        updated_protocols,
    )


def mark_stale(result: SessionResult) -> SessionResult:
    result.stale = True
    result.warnings.insert(
        0, CodedWarning("Stale", "stale: the session has changed since it was analysed")
    )
    return result


def make_not_evaluated_warning(protocol: str) -> CodedWarning:
    return CodedWarning(
        "NotEvaluated",
        f"{protocol} is not evaluated yet, or its evaluator failed; `backfill` or a restart of "
        "`serve --data` runs it",
    )


def make_earlier_results_warning(protocol: str, failure_message: str) -> CodedWarning:
    return CodedWarning(
        "EarlierResults",
        f"the results of {protocol} are from an earlier run; the last: {failure_message}",
    )


def make_earlier_metric_warning(metric: Failed) -> CodedWarning:
    return CodedWarning(
        "EarlierResults", f"{metric.name} is from an earlier run; the last: {metric.reason}"
    )
