"""Stub protocols with configurable results."""

from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.detection import ProtocolDetector, ProtocolFinding
from cognition_protocols.evaluation import Evaluation, ProtocolEvaluator, Scored


class StubProtocol(ProtocolDetector, ProtocolEvaluator):
    """Returns `detection` and `outcomes` as its results, or raises them if they are exceptions."""

    def __init__(self, name, detection="activated", outcomes=None):
        self.name, self.detection = name, detection
        self.outcomes = [make_scored(f"{name}-value", 1)] if outcomes is None else outcomes

    def detect(self, context):
        if isinstance(self.detection, BaseException):
            raise self.detection
        finding = ProtocolFinding(self.name, bool(self.detection), self.detection == "activated")
        if finding.activated:
            finding.activated_by_agent = {"lead": [f"{self.name}-skill"]}
        return finding

    def evaluate_session(self, session, judge):
        if isinstance(self.outcomes, BaseException):
            raise self.outcomes
        return Evaluation(outcomes=self.outcomes)


def make_scored(name, value):
    return Scored(name=name, value=value, provider="Test")


def make_pipeline(*protocols):
    pipeline = Pipeline.from_environment()
    for protocol in protocols:
        pipeline.catalog.detectors.register(protocol)
        pipeline.catalog.evaluators.register(protocol)
    return pipeline
