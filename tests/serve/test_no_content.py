import json

import cognition_protocols
from cognition_protocols.base.codes import CodedWarning
from cognition_protocols.detection.detector import Evidence
from cognition_protocols.evaluation import Failed, Scored, Skipped
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import Failure, ProtocolResult, SessionResult
from cognition_protocols.results.redaction import redact_content
from cognition_protocols.sandbox.examples import BOTH_PROTOCOLS, generate_session
from tests.support.http_server import get_problem_detail, write_sessions

QUOTE = "the merger closes on Friday"


def strip_strings(value):
    if isinstance(value, dict):
        return [strip_strings(item) for key, item in value.items() if not key.startswith("warning")]
    if isinstance(value, list):
        return [strip_strings(item) for item in value]
    return "" if isinstance(value, str) else value


def test_no_endpoint_returns_conversation_text(serve, tmp_path):
    file = write_sessions(tmp_path / "all" / "s.json", [generate_session("s", BOTH_PROTOCOLS)])
    (tmp_path / "all" / "bad.json").write_text(QUOTE)
    (full_result,) = (item.model_dump(mode="json") for item in cognition_protocols.analyze(file))
    accord, concord = (item["details"] for item in full_result["protocols"])
    conversation_texts = [
        *(item["text"] for item in concord["candidates"]),
        *(item["text"] for term in accord["terms"] for item in term["definitions"]),
        *(json.dumps(term["term"]) for term in accord["terms"]),
        QUOTE,
    ]
    assert len(conversation_texts) > 8
    server = serve(file.parent, content=False)

    def call_tool(name, **arguments):
        call = {"method": "tools/call", "params": {"name": name, "arguments": arguments}}
        headers = {"Accept": "application/json, text/event-stream"}
        return server.post("/mcp", json={"jsonrpc": "2.0", "id": 1, **call}, headers=headers)

    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "s"}]}
    send_request = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "SendMessage",
        "params": {"message": message},
    }
    for response in [
        *map(server.get, ("/api/v1/sessions", "/api/v1/sessions/s")),
        *map(server.get, ("/page/overview", "/page/session?id=s")),
        call_tool("list_sessions"),
        call_tool("get_session", session_id="s"),
        server.post("/a2a", json=send_request),
    ]:
        assert "CONCORD reached agreement" in response.text, response.url
        assert not [text for text in conversation_texts if text[:30] in response.text], response.url
    assert "--no-content" in get_problem_detail(server.get("/api/v1/sessions/s/timeline"), 403)
    assert call_tool("get_timeline", session_id="s").json()["result"]["isError"]
    assert strip_strings(server.json("/api/v1/sessions/s")) == strip_strings(full_result)


def test_text_of_plugins_judges_errors_and_cancelled_runs_is_withheld():
    def build_protocol_result(name, metric, **fields):
        metrics = [
            Scored(name=metric, value=1, reasoning=QUOTE),
            Skipped(name=metric, reason=QUOTE),
            Failed(name=metric, reason=QUOTE),
        ]
        evidence = [Evidence(kind="activated", agent="a", skill=QUOTE, rule=QUOTE)]
        return ProtocolResult(
            name=name, summary=QUOTE, metrics=metrics, evidence=evidence, **fields
        )

    result = SessionResult(
        session_id="s",
        warnings=[QUOTE, CodedWarning("CostUnknown", f"the cost is unknown: {QUOTE}")],
        caveats=[QUOTE],
        failures=[Failure(protocol="own", reason="EvaluatorFailed", message=QUOTE)],
        protocols=[
            build_protocol_result("own", "Own", details={QUOTE: 1, "name": QUOTE}),
            build_protocol_result(
                "concord", "ConcordRounds", details={"outcome": "ABORTED", "new": [QUOTE]}
            ),
        ],
    )
    redacted = redact_content(result, Catalog.load())
    assert "merger" not in redacted.model_dump_json()
    assert redacted.warnings[1].startswith("the cost is unknown")


def test_every_string_key_is_classified_for_redaction():
    """A new string key must be handled by `redact_content` or be added to `names`."""
    schema = SessionResult.model_json_schema(mode="serialization")
    string_keys = {
        key
        for record in (schema, *schema["$defs"].values())
        for key, property_schema in record.get("properties", {}).items()
        if '"string"' in json.dumps(property_schema)
        and not {"enum", "const"} & property_schema.keys()
    }
    withheld = {"warnings", "caveats", "message", "summary", "reasoning", "reason", "skill", "rule"}
    withheld |= {"scoreNotes"}
    names = {"sessionId", "labels", "name", "protocol", "spanId", "model", "provider", "cause"}
    names |= {"group", "unit", "enabledEvidence", "unknownTools", "startTime", "lastUsed"}
    names |= {"code", "warningCodes", "mixedLabels", "relatedSpanIds", "version"}
    names |= {"kind", "revision", "revisions", "staleProtocols", "callId", "relatedCallIds"}
    list_prefixes = ("agent", "skills", "protocols")
    assert {key for key in string_keys if not key.startswith(list_prefixes)} == withheld | names
