import json

import pytest

from cognition_protocols.analysis.expired_content import restore_findings
from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.detection.inventory import find_skill_versions
from cognition_protocols.session import LLMCall, Session, ToolCall
from tests.support.protocols import make_pipeline

PATH = "/project/skills/deploy/SKILL.md"
TEXT = "# Deploy\n\nRun the tests first.\n"


def build_call(name, output, span_id="a", **arguments):
    return ToolCall(span_id=span_id, name=name, input=json.dumps(arguments), output=output)


def build_injection(directory, suffix="", length=None):
    content = f"Base directory for this skill: {directory}/deploy\n\n{TEXT}{suffix}"
    return LLMCall(span_id="m", input=json.dumps([{"role": "user", "content": content}])[:length])


def find_version(*calls):
    session = Session(
        "s",
        llm_calls=[call for call in calls if isinstance(call, LLMCall)],
        tool_calls=[call for call in calls if isinstance(call, ToolCall)],
    )
    return find_skill_versions(session).get("deploy")


LOAD = build_call("load_skill", TEXT, skill_name="deploy")
LAUNCH = build_call("Skill", "Launching skill: deploy", skill="deploy")
EDITED_LOAD = build_call("load_skill", TEXT + "Then push.", "b", skill_name="deploy")


@pytest.mark.parametrize(
    "calls",
    [
        [build_call("Read", "1\t# Deploy\n2\t\n3\tRun the tests first.", file_path=PATH)],
        [build_call("read_file", f"@@ lines 1-3 of 3 @@\n{TEXT}", file_path=PATH, limit=3)],
        [build_call("Bash", TEXT.replace("\n", "\r\n"), command=f"cat {PATH}")],
        [LAUNCH, build_injection("/home/a")],
        [LAUNCH, build_injection("/home/b", "\nARGUMENTS: staging\nnow")],
    ],
)
def test_version_ignores_what_the_harness_adds(calls):
    assert find_version(*calls) == find_version(LOAD) is not None


def test_version_is_unknown_if_the_recorder_truncated_content():
    session = Session("s", tool_calls=[LOAD], warnings=[CodedWarning("ContentTruncated", "")])

    assert find_skill_versions(session) == {}


def test_version_survives_the_expiry_of_its_text():
    expired = Session("s", tool_calls=[ToolCall(span_id="a", name="load_skill")])
    previous = make_pipeline().analyze(Session("s", tool_calls=[LOAD]))
    result = make_pipeline().analyze(expired)

    restore_findings(result, previous, expired)

    assert [skill.version for skill in result.skills] == [find_version(LOAD)]


def test_result_has_another_version_after_an_edit():
    (skill,) = make_pipeline().analyze(Session("s", tool_calls=[EDITED_LOAD])).skills

    assert skill.version not in (None, find_version(LOAD))


@pytest.mark.parametrize(
    "calls",
    [
        [LAUNCH],
        [LAUNCH, build_injection("/home/a", length=-10)],
        [build_call("load_skill", None, skill_name="deploy")],
        [build_call("load_skill", json.dumps({"text": TEXT})[:-8], skill_name="deploy")],
        [build_call("load_skill", "# Deploy\n\nRun... [truncated]", skill_name="deploy")],
        [build_call("Read", "1\t# Deploy", file_path=PATH, limit=1)],
        [build_call("read_file", "@@ lines 1-1 of 3 @@\n# Deploy", file_path=PATH)],
        [build_call("Bash", TEXT + "Monday", command=f"cat {PATH}; date")],
        [LOAD, EDITED_LOAD],
    ],
)
def test_version_is_unknown_without_exactly_one_complete_text(calls):
    assert find_version(*calls) is None
