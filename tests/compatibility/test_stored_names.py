"""Pins the names that are stored, sent or hashed, which pydantic derives from Python names.

If a rename fails one of these tests, undo it or give the field its old name as an alias. Change an
expected value only to add a key.
"""

import hashlib
from types import SimpleNamespace

import msgspec
import pytest
from pydantic import TypeAdapter

from cognition_protocols.evaluation import Verdict
from cognition_protocols.evaluation.questions import Question, TextQuestion
from cognition_protocols.judge.prompts import compute_prompt_key
from cognition_protocols.judge.service import JudgeRequester
from cognition_protocols.protocols.accord import profile as accord_overview
from cognition_protocols.protocols.accord.uptake import GlossaryHandling, Uptake
from cognition_protocols.protocols.concord import profile as concord_overview
from cognition_protocols.protocols.concord.metrics.judged import Stances
from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.protocols.declared.evaluator import Grade
from cognition_protocols.results.model import SessionResult
from cognition_protocols.results.summary import decode_partial_result
from cognition_protocols.storage.annotations import Annotations
from cognition_protocols.storage.neo4j.session_reader import Extras
from tests.compatibility.test_stored import VERSIONS, read_stored

# For each stored type, the sorted keys of each JSON object in it.
STORED_KEYS = {
    SessionResult: [
        "activated agentsActivated agentsEnabled agentsUncertain counts details enabled "
        "enabledEvidence evidence finished metrics name revision rules skillsActivated "
        "skillsEnabled summary",
        "agent callId cause message relatedCallIds relatedSpanIds spanId",
        "agent kind rule skill spanId",
        "agentCalls cacheReadTokens cacheWriteTokens dollars dollarsLowerBound inputTokens "
        "llmCalls outputTokens seconds toolCalls uncountedCalls",
        "agentCounts agents caveats counts failures judge labels listingSeen mixedLabels protocols "
        "protocolsActivated protocolsEnabled revisions scoreNotes scores sessionId skills stale "
        "staleProtocols startTime useSeen warningCodes warnings",
        "agentsFailed agentsListed agentsUsed lastUsed listed listingTokens name unknownTools used "
        "version",
        "calls completionTokens dollars model promptTokens reused unanswered",
        "cause group name permanent reason status unit",
        "code group name reason status unit",
        "completionTokens costUsd model promptTokens",
        "group judge name provider reasoning status unit value",
        "kind name similarity",
        "message permanent protocol reason",
        "name nearestEvent reason status triggerCount violationCount violations",
    ],
    Annotations: ["labels notes scores"],
    Extras: ["calls labels mixedLabels resource scores"],
    Verdict: ["answer completionTokens dollars key model promptKey promptTokens"],
    ProtocolDefinition: [
        "agents commands delegations messages reads skills tools where writes",
        "description maxCount minCount name per requireAfter requireBefore since until when",
        "key operator values",
        "matchExpressions matchLabels",
        "name question",
        "name spec",
        "reanalyzeJudgeSessions reanalyzeWindow rubrics rules selector skillPrefixes steps",
    ],
    accord_overview.AccordDetails: [
        "agent text",
        "agreedDefinition contested definitions locked similarity term usesAfterLock verdict",
        "cached calls completion overlapsConcord prompt share",
        "calls share tokens",
        "contract overhead phases similarityThreshold termCount terms tokens",
        "errorCount errors valid warningCount warnings",
        "name status",
    ],
    concord_overview.ConcordDetails: [
        "agents candidates moreAgents moreCandidates outcome rounds source threshold "
        "tokensByPhase winner",
        "id proposer round scores text",
        "incumbent round worstOff worstOffAgent",
    ],
    # Stored in the reasoning of the glossary metrics.
    Uptake: ["by_agent evidence handling influence_evidence misquoted term"],
}


@pytest.mark.parametrize("stored_type", STORED_KEYS)
def test_stored_keys_do_not_change(stored_type):
    if isinstance(stored_type, msgspec.StructMeta):
        schema = msgspec.json.schema(stored_type)
    else:
        schema = TypeAdapter(stored_type).json_schema(mode="serialization")
    objects = [node for node in (schema, *schema.get("$defs", {}).values()) if "properties" in node]
    keys = sorted(" ".join(sorted(node["properties"])) for node in objects)
    assert keys == STORED_KEYS[stored_type]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_partial_result_has_the_values_of_the_stored_result(version):
    def list_values(result):
        return [
            (result.labels, result.mixed_labels, result.counts, result.use_seen),
            (list(result.failures), list(result.warnings), list(result.caveats)),
            [(item.name, item.activated, list(item.agents_uncertain)) for item in result.protocols],
            [(item.name, item.used, item.version) for item in result.skills or ()],
        ]

    nodes = read_stored(version)["nodes"]
    texts = [n["properties"]["result"] for n in nodes if "CognitionDetection" in n["labels"]]
    assert texts
    for text in texts:
        expected = SessionResult.model_validate_json(text)
        assert list_values(decode_partial_result(text)) == list_values(expected)


@pytest.mark.parametrize(
    ("answer_model", "expected_key"),
    [
        (GlossaryHandling, "f82bcf4b2ac6f660"),
        (Stances, "54e91436c34e33f5"),
        (Grade, "5ae04fec0866302a"),
    ],
)
def test_answer_models_keep_their_prompt_keys(answer_model, expected_key):
    """A model's class names, field names and docstrings are all part of the prompt."""
    assert (
        compute_prompt_key(Question("instructions", {"data": 1}, answer_model))[:16] == expected_key
    )


def test_the_prompt_key_of_a_text_question_does_not_change():
    question = TextQuestion("instructions", "text", {"temperature": 0}, 1)
    hashed_text = b'["instructions", "text", [["temperature", 0]], 1]'
    assert compute_prompt_key(question) == hashlib.sha256(hashed_text).hexdigest()


def test_the_verdict_key_does_not_change():
    settings = SimpleNamespace(model="model", judge_redact=True)
    asker = SimpleNamespace(_settings=settings, _steps=[SimpleNamespace(version="v1")])
    hashed_text = b'["model", {"temperature": 0, "redact": true, "middleware": ["v1"]}, "prompt"]'
    assert (
        JudgeRequester.compute_verdict_key(asker, "prompt")
        == hashlib.sha256(hashed_text).hexdigest()
    )
