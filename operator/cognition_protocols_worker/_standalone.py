"""The queue worker's functions that run outside an analysis, as in a plugin's scripts and tests.

They are here because ``read_snapshot`` reads the graph, which the evaluators' layer may not import.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cognition_protocols.analysis.store import Snapshot
from cognition_protocols.detection import ProtocolDetector, ProtocolFinding
from cognition_protocols.evaluation import Judge, ProtocolEvaluator
from cognition_protocols.judge import JudgeService, JudgeSettings
from cognition_protocols.protocols.builtin import McEvaluator as BaseMcEvaluator
from cognition_protocols.protocols.builtin import builtin_detectors, find_builtin_configs
from cognition_protocols.protocols.catalog import DetectorRegistry, EvaluatorRegistry
from cognition_protocols.session import Session
lazy from cognition_protocols.storage.neo4j.settings import GraphSettings
lazy from cognition_protocols.storage.neo4j.store import GraphStore

logger = logging.getLogger(__name__)


class McEvaluator(BaseMcEvaluator):
    """Outside an analysis, ``evaluate(session_id)`` reads the graph itself and writes nothing."""

    def _fetch_session_and_judge(self, session_id: str) -> tuple[Session, Judge]:
        snapshot = read_snapshot(session_id)
        judge = JudgeService(JudgeSettings.load()).session()
        return snapshot.session, judge.for_protocol(snapshot.verdicts.get(self.name, []))


def read_snapshot(session_id: str) -> Snapshot:
    # The caller's thread may have an event loop of its own.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, _read_from_graph(session_id)).result()


async def _read_from_graph(session_id: str) -> Snapshot:
    async with GraphStore(GraphSettings.load()) as store:
        return await store.read(session_id)


def builtin_evaluators() -> list[ProtocolEvaluator]:
    return [McEvaluator(name, config) for name, config in find_builtin_configs().items()]


def create_evaluator_registry() -> EvaluatorRegistry:
    """Return a new registry of the built-in and installed evaluators."""
    registry = EvaluatorRegistry(builtin_evaluators())
    registry.load_entry_points()
    return registry


def create_detector_registry() -> DetectorRegistry:
    """Return a new registry of the built-in and installed detectors."""
    registry = DetectorRegistry(builtin_detectors())
    registry.load_entry_points()
    return registry


def detect(
    context: Mapping[str, Any], detectors: Iterable[ProtocolDetector] | None = None
) -> dict[str, ProtocolFinding]:
    """Return findings keyed by detector name. A detector that raises is logged and omitted."""
    findings = {}
    for detector in create_detector_registry() if detectors is None else detectors:
        try:
            findings[detector.name] = detector.detect(context)
        except Exception, SystemExit:
            logger.exception("detector %r failed", detector.name)
    return findings
