"""Installs packages into a directory, in the layout of `pip install --target`."""

import importlib
import sys
from contextlib import contextmanager
from textwrap import dedent
from unittest import mock

DETECTORS = "cognition_protocol_detectors"
EVALUATORS = "cognition_protocol_evaluators"
JUDGE_MIDDLEWARE = "cognition_protocol_judge_middleware"
ENGINE_METRICS = "metrics_computation_engine.plugins"


def install_package(directory, name, files, entry_points):
    """`files` maps paths to text, and `entry_points` maps each group to names and targets."""
    groups = "".join(
        f"[{group}]\n" + "".join(f"{key} = {target}\n" for key, target in points.items())
        for group, points in entry_points.items()
    )
    info = f"{name}-1.0.dist-info"
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/entry_points.txt": groups,
    }
    for path, text in {**files, **metadata}.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(dedent(text), encoding="utf-8")
    importlib.invalidate_caches()


@contextmanager
def add_to_import_path(directory):
    """Add `directory` to `sys.path`. On exit, unload the modules imported from it."""
    with mock.patch.object(sys, "path", [str(directory), *sys.path]):
        try:
            yield directory
        finally:
            for name, module in list(sys.modules.items()):
                if str(vars(module).get("__file__")).startswith(str(directory)):
                    del sys.modules[name]
