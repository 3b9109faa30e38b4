"""A fault-injecting plugin. The file `<session>.<fault>` in $MOODS enables a fault."""

import ctypes
import logging
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

from cognition_protocols.detection import ProtocolDetector, ProtocolFinding
from cognition_protocols.evaluation import MetricSet, MetricSetEvaluator, Score


def _get_control_path(session_id, fault):
    return Path(os.environ["MOODS"], f"{session_id}.{fault}")


class Detector(ProtocolDetector):
    name = "moody"

    def detect(self, context):
        is_test_session = context["session_id"].startswith("moody-")
        if is_test_session and _get_control_path(context["session_id"], "detector-raises").exists():
            raise RuntimeError("the detector is in a bad mood")
        if is_test_session and _get_control_path(context["session_id"], "detector-exits").exists():
            os._exit(7)
        return ProtocolFinding(self.name, is_test_session, is_test_session)


def _inject_faults(session):
    with _get_control_path(session.id, "pids").open("a") as pids:
        print(os.getpid(), file=pids)
        if _get_control_path(session.id, "spawns").exists():
            print(subprocess.Popen(["sleep", "300"]).pid, file=pids)
        if _get_control_path(session.id, "forks").exists():
            fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[300])
            fork.start()
            print(fork.pid, file=pids)
        if _get_control_path(session.id, "spawns-an-eater").exists():
            script = "import time; eaten = b'x' * (400 << 20); time.sleep(300)"
            # Started through a shell, so that it is not a direct child.
            allocator = subprocess.Popen(
                ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", script]
            )
            print(allocator.pid, file=pids)
    with _get_control_path(session.id, "runs").open("a") as runs:
        print(os.getppid(), file=runs)
    if _get_control_path(session.id, "evaluator-raises").exists():
        raise RuntimeError("the evaluator is in a bad mood")
    if _get_control_path(session.id, "talks").exists():
        print("a plugin's print")
        logging.getLogger("moody").warning("a plugin's %s", "log", extra={"lock": os})
    if _get_control_path(session.id, "segfaults").exists():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if _get_control_path(session.id, "spins").exists():
        re.match("(a+)+$", "a" * 80 + "b")
    allocations = []
    while _get_control_path(session.id, "eats").exists():
        allocations += [b"x" * (1 << 20)] * (len(allocations) < 2000)
        time.sleep(0.001)
    while _get_control_path(session.id, "hangs").exists():
        time.sleep(0.02)


_METRICS = MetricSet("Moody", _inject_faults)
_METRICS.metric("Mood", formula="Always a half.")(lambda _: Score(0.5))
EVALUATOR = MetricSetEvaluator("moody", _METRICS)
