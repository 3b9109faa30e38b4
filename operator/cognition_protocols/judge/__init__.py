"""Calls to the judge model: providers, budget and the reuse of verdicts."""

from cognition_protocols.judge.service import JudgeService
lazy from cognition_protocols.judge.settings import JudgeSettings

__all__ = ["JudgeService", "JudgeSettings"]
