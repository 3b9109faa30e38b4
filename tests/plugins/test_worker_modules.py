"""The old worker's submodules, and the owner of a span."""

from importlib import import_module

import pytest

from cognition_protocols.evaluation import Evaluation, ProtocolEvaluator
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from cognition_protocols.session import parse_context
from cognition_protocols_worker import kg
from cognition_protocols_worker.detectors import SessionSpans, default_registry
from cognition_protocols_worker.protocols import accord, concord

NAMES = {
    "cli": "main",
    "detectors.base": "ProtocolDetector ProtocolFinding SessionSpans",
    "detectors.registry": "ENTRY_POINT_GROUP DetectorRegistry default_registry detect",
    "detectors.skills": "SkillProtocolDetector",
    "evaluators.base": "Evaluation ProtocolEvaluator",
    "evaluators.mce": "McEvaluator",
    "evaluators.registry": "ENTRY_POINT_GROUP EvaluatorRegistry builtin_evaluators",
    "plugins": "Registry",
    "queues": "NEW_SESSION_TO_COGNITION_PROTOCOLS_Q",
}


@pytest.mark.parametrize(("module_name", "names"), NAMES.items())
def test_a_submodule_has_its_names(module_name, names):
    module = import_module(f"cognition_protocols_worker.{module_name}")
    assert set(names.split()) <= set(vars(module))


@pytest.mark.parametrize("protocol", [accord, concord])
def test_a_protocol_module_builds_its_detector_and_evaluator(protocol):
    assert protocol.detector().detect(generate_session("s1", BOTH_PROTOCOLS)).activated
    assert protocol.evaluator().name == protocol.NAME
    assert protocol.NAME in [detector.name for detector in default_registry().detectors()]


def test_an_evaluator_fetches_the_session_under_analysis_without_a_graph():
    class Fetching(ProtocolEvaluator):
        def evaluate(self, session_id):
            context = kg.fetch_session(kg.reader(), session_id)
            return Evaluation(summary=context["tool_spans"][0]["toolName"])

    session = parse_context({"session_id": "s1", "tool_spans": [{"toolName": "bash"}]})
    assert Fetching().evaluate_session(session, judge=None).summary == "bash"


@pytest.mark.parametrize(("call_id", "expected"), [("c2", "helper"), ("c9", "lead"), ("", "lead")])
def test_agent_call_id_outranks_the_parent_span(call_id, expected):
    tool = {"parentSpanId": "a1", "agentCallId": call_id}
    context = {
        "session_id": "s1",
        "agent_spans": [
            {"id": "c1", "spanId": "a1", "agentName": "lead"},
            {"id": "c2", "spanId": "a2", "agentName": "helper"},
        ],
        "tool_spans": [tool],
    }

    assert SessionSpans.of(context).agent_of(tool) == expected
    assert parse_context(context).tool_calls[0].agent == expected
