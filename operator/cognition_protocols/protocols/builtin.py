"""The built-in protocols, and the evaluator whose metrics an MCE config file selects."""

import logging
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import DirectoryPath, Field

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.settings import Settings
from cognition_protocols.detection import ProtocolDetector, SkillProtocolDetector
from cognition_protocols.evaluation import Evaluation, Judge, MetricSet, ProtocolEvaluator
from cognition_protocols.evaluation.metrics import (
    EVALUATION_CONTEXT,
    MetricDescription,
    format_unknown_metric,
)
from cognition_protocols.mce.results import to_legacy_evaluation
from cognition_protocols.protocols import accord, concord
from cognition_protocols.session import Session
lazy from cognition_protocols.mce.plugins import (
    EngineMetric,
    compute_engine_metrics,
    find_entry_points,
    read_metric_names,
)

logger = logging.getLogger(__name__)

METRIC_SETS: dict[str, MetricSet[Any]] = {"accord": accord.METRICS, "concord": concord.METRICS}
#: Each lists all the metrics of its protocol, in order, for users to copy and edit.
PACKAGED_CONFIGS = {"accord": accord.CONFIG, "concord": concord.CONFIG}


class ProtocolSettings(Settings):
    """Which metrics are computed."""

    metric_config_dir: DirectoryPath | None = Field(
        None,
        description="A directory whose `accord_mce_config.yaml` and `concord_mce_config.yaml`, "
        "where present, replace the packaged ones.",
    )


def builtin_detectors() -> list[ProtocolDetector]:
    return [
        SkillProtocolDetector("accord", *accord.PREFIXES),
        SkillProtocolDetector("concord", *concord.PREFIXES),
    ]


def find_builtin_configs() -> dict[str, Path]:
    """Return the path of the effective config for each built-in protocol."""
    configs = dict(PACKAGED_CONFIGS)
    protocols = {f"{name}_mce_config.yaml": name for name in configs}
    directory = ProtocolSettings.load().metric_config_dir
    for path in sorted(directory.glob("*.y*ml")) if directory else ():
        if path.name in protocols:
            configs[protocols[path.name]] = path
        else:
            logger.warning(
                "ignoring %r: the supported files are %s", str(path), " and ".join(protocols)
            )
    return configs


class McEvaluator(ProtocolEvaluator):
    """Computes the metrics that an MCE worker config names: built-in ones, and installed ones.

    ``service_factory`` built the platform's engine. That engine is not run, so it has no effect.
    """

    def __init__(
        self, name: str, config_path: str | PathLike[str], *, service_factory: object = None
    ) -> None:
        if service_factory is not None:
            logger.warning("the service_factory of evaluator %r has no effect", name)
        self.name = name
        if name in METRIC_SETS:
            self.profile = METRIC_SETS[name].profile
        self.config_path = Path(config_path)
        # The contents of a packaged config are known, and the YAML parser is slow to load.
        is_packaged = self.config_path == PACKAGED_CONFIGS.get(name)
        self._names = (
            list(METRIC_SETS[name].definitions)
            if is_packaged
            else read_metric_names(self.config_path)
        )
        builtin = {
            n: d for metric_set in METRIC_SETS.values() for n, d in metric_set.definitions.items()
        }
        plugin_names = [metric for metric in self._names if metric not in builtin]
        available = find_entry_points() if plugin_names else {}
        if unknown := [metric for metric in plugin_names if metric not in available]:
            raise InputError(
                f"{config_path}: {format_unknown_metric(unknown[0], [*builtin, *available])}"
            )
        self._plugins = {metric: EngineMetric(metric, available[metric]) for metric in plugin_names}
        self._descriptions = [builtin.get(n) or self._plugins[n].description for n in self._names]

    def list_metrics(self) -> list[MetricDescription] | None:
        """Return the configured metrics, or ``None`` if a subclass may compute others."""
        is_inherited = type(self).evaluate_session is McEvaluator.evaluate_session
        return self._descriptions if is_inherited and not self._overrides_evaluate else None

    def evaluate_session(self, session: Session, judge: Judge) -> Evaluation:
        if self._overrides_evaluate:
            return super().evaluate_session(session, judge)
        return self._compute_metrics(session, judge)

    def evaluate(self, session_id: str) -> Evaluation:
        """The queue worker's API, which returns results in ``passed`` and ``failed``."""
        current = EVALUATION_CONTEXT.get(None)
        if current is None or current[0].id != session_id:
            current = self._fetch_session_and_judge(session_id)
        return to_legacy_evaluation(self._compute_metrics(*current), session_id)

    @property
    def _overrides_evaluate(self) -> bool:
        return type(self).evaluate is not McEvaluator.evaluate

    def _fetch_session_and_judge(self, session_id: str) -> tuple[Session, Judge]:
        raise InputError(f"session {session_id!r} is not being analysed; call evaluate_session")

    def _compute_metrics(self, session: Session, judge: Judge) -> Evaluation:
        evaluation = Evaluation()
        outcomes = []
        platform_reasoning: dict[str, str] = {}
        for protocol, metrics in METRIC_SETS.items():
            names = [name for name in self._names if name in metrics.definitions]
            if names or protocol == self.name:
                protocol_evaluation = metrics.evaluate(session, judge, names)
                outcomes += protocol_evaluation.outcomes
                platform_reasoning |= protocol_evaluation.platform_reasoning
                # Keep only the summary and chart data of this evaluator's own protocol.
                if protocol == self.name:
                    evaluation = protocol_evaluation
        if self._plugins:
            plugins = list(self._plugins.values())
            outcomes += compute_engine_metrics(plugins, session, outcomes, judge)
        evaluation.outcomes, evaluation.platform_reasoning = outcomes, platform_reasoning
        return evaluation
