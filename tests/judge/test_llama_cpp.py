"""Opt-in: checks that a real llama.cpp server accepts the requests, not the answers' quality."""

import os
from typing import Literal

import pytest
from pydantic import BaseModel

from cognition_protocols.evaluation import Question
from cognition_protocols.judge import JudgeService, JudgeSettings

PORT = os.environ.get("LLAMA_SERVER_PORT")


class Stance(BaseModel):
    stance: Literal["FOR", "AGAINST"]


class Stances(BaseModel):
    first: Stance
    second: Stance


@pytest.mark.skipif(not PORT, reason="set LLAMA_SERVER_PORT to that of a local llama-server")
def test_llama_cpp_takes_the_schema_and_reports_usage(monkeypatch):
    monkeypatch.setenv("LLM_BASE_MODEL_URL", f"http://127.0.0.1:{PORT}/v1")
    monkeypatch.setenv("LLM_MODEL_NAME", "local")
    session = JudgeService(JudgeSettings.load()).session()
    data = {"first": "I <b>love</b> this plan.", "second": "Ça ne marchera jamais."}

    answer, verdict = session.for_protocol([]).ask(Question("Give each stance.", data, Stances))

    assert isinstance(answer, Stances)
    assert session.spend.calls == 1
    assert verdict.prompt_tokens > 100
    assert verdict.completion_tokens > 0
