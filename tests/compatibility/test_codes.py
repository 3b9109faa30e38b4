"""Behaviour depends on the codes of warnings and skip reasons, and never on their wording."""

import ast
import copy
import json
import pickle
import re
from pathlib import Path
from typing import get_args

import pytest

import cognition_protocols
from cognition_protocols.base.codes import CodedWarning, SkipCode, WarningCode, list_codes
from cognition_protocols.base.masking import mask_text
from cognition_protocols.detection.ambiguous_calls import has_missing_calls
from cognition_protocols.detection.content_warnings import find_content_warnings
from cognition_protocols.evaluation import MetricSet, Skip, Skipped
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.comparison.comparer import Comparer
from cognition_protocols.results.comparison.model import INCOMPLETE_WARNING
from cognition_protocols.results.model import Counts, ProtocolResult, SessionResult
from cognition_protocols.results.redaction import redact_content
from cognition_protocols.results.skills import aggregate_skills
from cognition_protocols.results.summary import SessionSummary
from cognition_protocols.serve.mcp.responses import SkillsResponse, truncate_response
from cognition_protocols.session import Session
from cognition_protocols.session.masking import mask_session
from cognition_protocols.storage.upgrades import upgrade_result

ROOT = Path(__file__).parents[2]
WARNING_CODES, SKIP_CODES = get_args(WarningCode.__value__), get_args(SkipCode.__value__)


def test_codes_survive_json_masking_pickling_and_copying():
    warnings = [CodedWarning(code, f"text {index}") for index, code in enumerate(WARNING_CODES)]
    result = SessionResult(session_id="s", warnings=warnings, caveats=warnings[:1])
    result.warnings.append("a plugin's text")
    expected = [*WARNING_CODES, "Other"]
    text = mask_text(result.model_dump_json())
    assert json.loads(text)["warningCodes"] == expected
    assert json.loads(text)["warnings"] == [*warnings, "a plugin's text"]
    for clone in (
        SessionResult.model_validate_json(text),
        pickle.loads(pickle.dumps(result)),
        copy.deepcopy(result),
    ):
        assert (clone.warning_codes, list_codes(clone.caveats)) == (expected, expected[:1])


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("the cost is unknown: some model calls do not name their model", "CostUnknown"),
        ("no prompt was recorded, so listed skills cannot be seen", "PromptsMissing"),
        (
            "a subagent's own history was not read, so calls and skills may be missing; "
            "pass the harness's whole folder",
            "CallsMissing",
        ),
        (
            "the session's earlier spans were older than the intake's --keep-days and are "
            "deleted, so this covers only the later ones",
            "CallsDeleted",
        ),
        ("a plugin's text", "Other"),
    ],
)
def test_a_warning_stored_without_a_code_gets_one(text, code):
    result = SessionResult.model_validate_json(json.dumps({"sessionId": "s", "warnings": [text]}))
    assert result.warning_codes == ["Other"]
    upgrade_result(result)
    assert (result.warnings, result.warning_codes) == ([text], [code])


@pytest.mark.parametrize(
    "fields",
    [
        {"reason": "no `init` or `start` succeeded, and no CONCORD message was recorded"},
        {"reason": "reworded", "code": "RunNotStarted"},
    ],
)
def test_a_run_that_never_started_is_classified_by_its_code(fields):
    metrics = [{"name": "ConcordRounds", "status": "skipped", **fields}]
    run = ProtocolResult.model_validate_json(json.dumps({"name": "concord", "metrics": metrics}))
    upgrade_result(SessionResult(session_id="s", protocols=[run]))
    assert Catalog.load().get_profile("concord").classify_run(run) == "not-started"


def test_reworded_warnings_have_the_same_effect():
    codes = ["CallsMissing", "ContentMissing", "SecretsMasked"]
    session = mask_session(Session("s", warnings=[CodedWarning(c, "reworded") for c in codes]))
    assert list_codes(session.warnings) == ["CallsMissing", "ContentMissing"]
    assert has_missing_calls(session)
    assert find_content_warnings(session) == []
    assert list_codes(find_content_warnings(Session("s"))) == ["ContentMissing"]
    result = redact_content(SessionResult.from_session(session), Catalog.load())
    assert result.warning_codes == ["CallsMissing", "ContentMissing"]
    assert "reworded" not in result.model_dump_json()


@pytest.mark.parametrize(
    ("skip", "code", "summary"),
    [
        (Skip("no run"), "Other", "no run"),
        (Skip("no run", code="RunNotStarted", summary="Not run"), "RunNotStarted", "Not run"),
    ],
)
def test_a_skip_gives_its_code_and_summary(skip, code, summary):
    def read_run(session):
        raise copy.copy(skip)

    metrics = MetricSet("Test", read_run)
    metrics.metric("M", formula="1")(lambda run: None)
    evaluation = metrics.evaluate(Session("s"), None)
    assert evaluation.outcomes == [Skipped(name="M", unit="score", reason="no run", code=code)]
    assert evaluation.summary == summary


def test_each_built_in_skip_has_a_code():
    paths = Path(cognition_protocols.__file__).parent.glob("protocols/**/*.py")
    uncoded = [
        f"{path.name}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") == "Skip"
        and "code" not in [keyword.arg for keyword in node.keywords]
    ]
    assert uncoded == []


def test_argo_templates_match_both_blocking_warnings():
    """Installed templates of 0.2.0 match these prefixes, and pass bad data if one changes."""
    comparer = Comparer(Catalog.load(), "version", None)
    for index in range(40):
        tokens = None if index >= 25 else 100 + index
        result = SessionResult(
            session_id=f"s{index}",
            labels={"version": "1" if index < 20 else "2"},
            counts=Counts(input_tokens=tokens, output_tokens=tokens),
        )
        comparer.add(SessionSummary.from_result(result))
    report = comparer.build_report("1", ["tokens"])
    report.warnings.insert(0, INCOMPLETE_WARNING)
    document = json.loads(report.model_dump_json())
    assert document["warnings"][0].startswith("some files or sessions had errors")
    assert document["warnings"][1].startswith("the groups differ in what is left out")
    assert document["warningCodes"] == ["ReadError", "UnevenMissingValues"]
    template = (ROOT / "manifests" / "argo-rollouts.yaml").read_text()
    assert f"none(result.warningCodes, # in {document['warningCodes']})" in template


def test_the_docs_list_every_code():
    section = (ROOT / "docs/reference/apis.md").read_text().split("## Warning codes")[1]
    cells = "".join(re.findall(r"^\|([^|]+)\|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", cells)) == {*WARNING_CODES, *SKIP_CODES}


def test_a_skills_report_has_a_code_for_each_warning():
    report = aggregate_skills([SessionResult(session_id="stored without skills")])
    assert report.model_dump(mode="json")["warningCodes"] == ["SkillsUnknown"]


def test_a_truncated_mcp_response_keeps_the_codes_of_its_warnings():
    warnings = [CodedWarning("ReadError", f"{number}: {'x' * 50}") for number in range(2000)]
    response = truncate_response(SkillsResponse(skills=[], sessions=0, warnings=warnings, total=0))
    assert 0 < len(response.warnings) < 2000
    assert response.warning_codes == ["ReadError"] * len(response.warnings)
