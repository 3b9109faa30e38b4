"""The catalog of built-in, installed and declared protocols, and its plugin registries."""

import logging
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar, Literal, Self

from cognition_protocols.base.errors import InputError
from cognition_protocols.base.records import Record
from cognition_protocols.detection import ProtocolDetector
from cognition_protocols.evaluation import (
    MetricSet,
    MetricSetEvaluator,
    ProtocolEvaluator,
    ProtocolProfile,
)
from cognition_protocols.evaluation.metrics import MetricDescription, format_unknown_metric
from cognition_protocols.evaluation.outcomes import format_error
from cognition_protocols.evaluation.thresholds import Threshold
from cognition_protocols.protocols.builtin import (
    METRIC_SETS,
    McEvaluator,
    builtin_detectors,
    find_builtin_configs,
)
from cognition_protocols.protocols.declared.evaluator import (
    CompositeEvaluator,
    add_rubrics,
    list_evaluator_metrics,
)
from cognition_protocols.protocols.declared.profile import DeclaredProfile
lazy from cognition_protocols.protocols.declared import ProtocolDefinition, read_definitions
lazy from cognition_protocols.protocols.declared.evaluator import (
    DeclaredDetector,
    DeclaredSkillDetector,
)
lazy from cognition_protocols.protocols.declared.metrics import (
    GENERAL_METRICS,
    build_declared_metrics,
    describe_general_metric,
)

logger = logging.getLogger(__name__)


class _CallableList[T](list[T]):
    """Lets a plugin write either ``registry.names`` or ``registry.names()``."""

    def __call__(self) -> Self:
        return self


class Registry[Item: (ProtocolDetector, ProtocolEvaluator)]:
    """Items by protocol name. The mapping is copy-on-write, so readers need no lock."""

    base: ClassVar[type]
    group: ClassVar[str]

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._items: dict[str, Item] = {}
        self._lock = Lock()
        #: The installed plugins, including those that failed to load.
        self.entry_points: list[EntryPoint] = []
        for item in items:
            self.register(item)

    def register(self, item: Item, *, replace: bool = False) -> None:
        if not isinstance(item, self.base):
            raise TypeError(f"expected a {self.base.__name__}, not {type(item).__name__}")
        if not item.name or not isinstance(item.name, str):
            raise TypeError(f"{type(item).__name__} has no name")
        with self._lock:
            if item.name in self._items and not replace:
                raise ValueError(f"protocol {item.name!r} is already registered")
            self._items = dict(sorted({**self._items, item.name: item}.items()))

    def remove(self, name: str) -> None:
        with self._lock:
            self._items = {key: item for key, item in self._items.items() if key != name}

    @property
    def names(self) -> _CallableList[str]:
        return _CallableList(self._items)

    @property
    def items(self) -> _CallableList[Item]:
        """The items sorted by name, which is the order in which they run."""
        return _CallableList(self._items.values())

    def get(self, name: str) -> Item | None:
        return self._items.get(name)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items())

    def load_entry_points(self, installed: EntryPoints | None = None) -> None:
        """Register installed plugins. Log a warning for each that fails or has a duplicate name.

        Pass the result of ``find_installed_plugins()`` as ``installed`` to avoid another scan.
        """
        installed = find_installed_plugins() if installed is None else installed
        plugins = installed.select(group=self.group)
        # Discovery order depends on the file system, so sort to resolve duplicates consistently.
        self.entry_points = sorted(plugins, key=lambda p: (p.name, p.value))
        for entry_point in self.entry_points:
            try:
                self.register(self._instantiate_plugin(entry_point))
            except (Exception, SystemExit) as error:
                logger.warning(
                    "entry point %r (%s) of %s is not loaded: %s",
                    entry_point.name,
                    entry_point.value,
                    self.group,
                    format_error(error),
                )

    def _instantiate_plugin(self, entry_point: EntryPoint) -> Any:
        """Load ``entry_point``, which names an instance, a class or a factory function."""
        target = entry_point.load()
        return target() if callable(target) and not isinstance(target, self.base) else target


class DetectorRegistry(Registry[ProtocolDetector]):
    base = ProtocolDetector
    group = "cognition_protocol_detectors"

    def detectors(self) -> list[ProtocolDetector]:
        return self.items


class EvaluatorRegistry(Registry[ProtocolEvaluator]):
    base = ProtocolEvaluator
    group = "cognition_protocol_evaluators"

    def evaluators(self) -> list[ProtocolEvaluator]:
        return self.items

    def _instantiate_plugin(self, entry_point: EntryPoint) -> Any:
        plugin = super()._instantiate_plugin(entry_point)
        return (
            MetricSetEvaluator(entry_point.name, plugin)
            if isinstance(plugin, MetricSet)
            else plugin
        )


def find_installed_plugins() -> EntryPoints:
    """Return entry points that include those of all detectors and evaluators."""
    return entry_points() if _may_have_plugins() else EntryPoints()


def _may_have_plugins() -> bool:
    """Search the installed packages for our groups, which is much faster than parsing them."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_distributions")]
    if finders != [PathFinder] or any(map(os.path.isfile, sys.path)):
        return True  # Packages may be elsewhere than in directories, such as in a zip file.
    groups = [registry.group.encode() for registry in (DetectorRegistry, EvaluatorRegistry)]
    for directory in sys.path:
        with suppress(OSError):
            for name in os.listdir(directory or "."):  # noqa: PTH208
                if name.lower().endswith("-info"):
                    path = os.path.join(directory, name, "entry_points.txt")  # noqa: PTH118
                    with suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
                        content = file.read()
                        if any(group in content for group in groups):
                            return True
    return False


DEFAULT_PROFILE = DeclaredProfile()
_BUILTIN_METRICS: dict[str, MetricDescription] = {
    name: metric
    for metric_set in METRIC_SETS.values()
    for name, metric in metric_set.definitions.items()
}


class ListedMetric(Record, extra="allow"):
    """The fields of a ``MetricDescription``."""

    protocol: str
    name: str
    formula: str
    group: str
    unit: str
    range: str
    better: Literal["higher", "lower", "neither"]
    skipped_when: str
    judged: bool
    if_unfinished: int | float | None
    minimum: float | None
    maximum: float | None


class MetricsReport(Record):
    """The schema of ``metrics --format json``."""

    metrics: list[ListedMetric]


def read_declared_protocols(files: Iterable[Path]) -> dict[str, ProtocolDefinition]:
    """Return the definitions in ``files`` by name. Raise ``InputError`` if two conflict."""
    first_declarations: dict[str, tuple[Path, ProtocolDefinition]] = {}
    for path in files:
        for definition in read_definitions(path):
            other_path, first_definition = first_declarations.setdefault(
                definition.name, (path, definition)
            )
            if first_definition != definition:
                raise InputError(
                    f"{path}: protocol {definition.name!r} is declared differently in {other_path}"
                )
    return {name: definition for name, (_, definition) in first_declarations.items()}


class Catalog:
    """``Catalog()`` is empty; ``Catalog.load()`` registers the protocols.

    It is safe to modify while other threads analyse sessions.
    """

    def __init__(self) -> None:
        self.detectors = DetectorRegistry()
        self.evaluators = EvaluatorRegistry()
        #: Copy-on-write, so readers need no lock.
        self.declared: Mapping[str, ProtocolDefinition] = {}
        #: The revision of each declared protocol, and the last one of each that a store has
        #: deleted. Also copy-on-write.
        self.revisions: Mapping[str, str] = {}
        self._lock = Lock()

    @classmethod
    def load(cls, files: Iterable[Path] = ()) -> Self:
        """Load the built-in protocols, then installed plugins, then declarations in ``files``."""
        catalog = cls()
        for detector in builtin_detectors():
            catalog.detectors.register(detector)
        for name, config in find_builtin_configs().items():
            catalog.evaluators.register(McEvaluator(name, config))
        installed = find_installed_plugins()
        catalog.detectors.load_entry_points(installed)
        catalog.evaluators.load_entry_points(installed)
        for definition in read_declared_protocols(files).values():
            catalog.add_definition(definition)
        return catalog

    def add_definition(self, definition: ProtocolDefinition) -> None:
        """Register ``definition``, replacing any earlier declaration of the same name.

        If a plugin has an evaluator of that name and no detector, its metrics are included.
        """
        name, spec = definition.name, definition.spec
        detector = (
            DeclaredSkillDetector(name, spec.selector, spec.rules, spec.skill_prefixes)
            if spec.skill_prefixes
            else DeclaredDetector(name, spec.selector, spec.rules)
        )
        metrics = build_declared_metrics(detector, spec.steps)
        add_rubrics(metrics, spec.rubrics)
        with self._lock:
            if name in self.detectors.names() and name not in self.declared:
                raise InputError(
                    f"protocol {name!r} is built in or comes from a plugin; choose another name"
                )
            declared_evaluator, plugin = (
                MetricSetEvaluator(name, metrics),
                self._get_plugin_evaluator(name),
            )
            evaluator = (
                CompositeEvaluator(declared_evaluator, plugin) if plugin else declared_evaluator
            )
            self.declared = {**self.declared, name: definition}
            # Register the evaluator first, so that a detected protocol can always be evaluated.
            self.evaluators.register(evaluator, replace=True)
            self.detectors.register(detector, replace=True)
            # Last, so that a result of the previous definition never gets the new revision.
            self.revisions = {**self.revisions, name: definition.revision}

    def remove_definition(self, name: str) -> None:
        """Remove the declared protocol ``name``. Do nothing if it is not declared."""
        with self._lock:
            if name in self.declared:
                plugin = self._get_plugin_evaluator(name)
                self.declared = {
                    key: definition for key, definition in self.declared.items() if key != name
                }
                self.revisions = {key: item for key, item in self.revisions.items() if key != name}
                self.detectors.remove(name)
                self.evaluators.remove(name)
                if plugin:
                    self.evaluators.register(plugin)

    def add_deleted_definition(self, definition: ProtocolDefinition) -> None:
        """Keep only the revision of ``definition``, so that older results remain stale."""
        with self._lock:
            if not self.detectors.get(definition.name):
                self.revisions = {**self.revisions, definition.name: definition.revision}

    def _get_plugin_evaluator(self, name: str) -> ProtocolEvaluator | None:
        evaluator = self.evaluators.get(name)
        if isinstance(evaluator, CompositeEvaluator):
            return evaluator.plugin
        return None if name in self.declared else evaluator

    def list_metrics_by_protocol(self) -> dict[str, list[MetricDescription] | None]:
        """Return each protocol's metrics, or ``None`` if its evaluator does not list them."""
        return {evaluator.name: list_evaluator_metrics(evaluator) for evaluator in self.evaluators}

    def list_metrics(self) -> MetricsReport:
        """Return the metrics of every evaluator that lists them."""
        keys = MetricDescription.__struct_fields__
        return MetricsReport(
            metrics=[
                ListedMetric(protocol=protocol, **{key: getattr(metric, key) for key in keys})
                for protocol, metrics in self.list_metrics_by_protocol().items()
                for metric in metrics or ()
            ]
        )

    def get_profile(self, protocol: str) -> ProtocolProfile:
        evaluator = self.evaluators.get(protocol)
        return (evaluator and evaluator.profile) or DEFAULT_PROFILE

    def describe_metrics(
        self, protocol: str, names: Collection[str]
    ) -> dict[str, MetricDescription | None]:
        """Describe the metrics ``names`` of a stored result, in the order of their definitions.

        The result may have been computed with another config, or from a definition that this
        catalog lacks. Unknown metrics map to ``None``, and come last.
        """
        evaluator = self.evaluators.get(protocol)
        descriptions = (evaluator and list_evaluator_metrics(evaluator)) or ()
        known = _BUILTIN_METRICS | {metric.name: metric for metric in descriptions}
        order = [name for name in (*GENERAL_METRICS, *known) if name in names]
        return {
            name: known.get(name) or describe_general_metric(name)
            for name in (*order, *sorted(names))
        }

    def check_metric(self, name: str) -> None:
        """Raise ``InputError`` if ``name`` is unknown. A metric disabled by a config is known."""
        known = set(_BUILTIN_METRICS)
        for metrics in self.list_metrics_by_protocol().values():
            if metrics is None:
                return
            known.update(metric.name for metric in metrics)
        if name not in known:
            raise InputError(format_unknown_metric(name, known))

    def check_threshold(self, threshold: Threshold) -> None:
        """Raise ``InputError`` if ``threshold`` names an unknown protocol or metric."""
        known = self.evaluators.names()
        if threshold.protocol is not None and threshold.protocol not in known:
            raise InputError(
                f"no protocol {threshold.protocol!r} has metrics; these do: {', '.join(known)}"
            )
        self.check_metric(threshold.metric)
        descriptions = self.list_metrics_by_protocol().get(threshold.protocol or "")
        if descriptions is not None and all(
            metric.name != threshold.metric for metric in descriptions
        ):
            raise InputError(f"protocol {threshold.protocol!r} has no metric {threshold.metric}")

    def check_protocol(self, name: str) -> None:
        """Raise ``InputError`` if no detector has ``name``, which reports show in upper case."""
        known = sorted(self.detectors.names())
        if name.lower() not in map(str.lower, known):
            raise InputError(f"unknown protocol {name!r}; the known ones are {', '.join(known)}")

    def list_threshold_warnings(self, thresholds: Iterable[Threshold]) -> list[str]:
        """Return warnings for ``thresholds`` whose bounds do not fit their metrics' ranges."""
        metrics_by_protocol = self.list_metrics_by_protocol()
        warnings = (
            warning
            for threshold in thresholds
            for protocol, metrics in metrics_by_protocol.items()
            for metric in metrics or ()
            if metric.name == threshold.metric and threshold.protocol in (None, protocol)
            for warning in threshold.iter_unit_warnings(metric)
        )
        return list(dict.fromkeys(warnings))
