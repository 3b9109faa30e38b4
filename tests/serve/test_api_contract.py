"""API tests that are too slow for `make test`: schemathesis, Argo Rollouts, a Neo4j restart."""

import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from tests.support.command import ROOT
from tests.support.http_server import get_problem_detail, make_minimal_session, write_sessions
from tests.support.kube import create_namespace
from tests.support.waiting import wait_until

pytestmark = pytest.mark.extended

ARGO = "github.com/argoproj/argo-rollouts@v1.9.0"
TEMPLATE = ROOT / "manifests" / "argo-rollouts.yaml"
TOKEN = "made-up-token"


@pytest.fixture(scope="module")
def argo_directory(tmp_path_factory):
    module_info = subprocess.check_output(
        ["go", "mod", "download", "-json", ARGO], cwd=tmp_path_factory.mktemp("argo")
    )
    return Path(json.loads(module_info)["Dir"])


@pytest.mark.parametrize("source", ["served_files", "served_graph"])
def test_responses_to_generated_requests_match_the_schema(source, request, tmp_path):
    # Fixed values let some generated requests pass parameter validation.
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-path-regex = "timeline"\nparameters = {id = "both-protocols"}\n'
        '[[operations]]\ninclude-path-regex = "compare"\nparameters = {by = "activated.concord"}\n'
    )
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run"),
        f"{request.getfixturevalue(source).url}/openapi.json",
        *("--checks=all", "--seed=1", "--generation-database=none", "--request-timeout=120"),
        # The schema cannot express which labels and cursors are valid.
        "--exclude-checks=positive_data_acceptance",
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"NO_PROXY": "*"}, check=True)


def test_a_stopped_graph_returns_503_until_it_restarts(served_graph, neo4j_server):
    before = served_graph.json("/api/v1/sessions")
    neo4j_server.stop()
    for path in ("sessions", "sessions/x", "sessions/x/timeline", "skills", "compare?by=model"):
        assert "Neo4j" in get_problem_detail(served_graph.get(f"/api/v1/{path}"), 503)
    neo4j_server.start()
    wait_until(lambda: served_graph.get("/api/v1/sessions").json() == before, 300)


def test_argo_s_crd_admits_the_template(argo_directory, cluster):
    crd = argo_directory / "manifests" / "crds" / "analysis-template-crd.yaml"
    cluster.kubectl("apply", "--server-side", "-f", str(crd))
    wait_until(lambda: "Established" in cluster.kubectl("get", "-f", str(crd), "-o", "json"))
    wait_until(lambda: "analysistemplates" in cluster.kubectl("api-resources"))
    create = ("create", "-n", create_namespace(cluster), "--validate=strict", "-f", "-")
    text = TEMPLATE.read_text()
    with pytest.raises(Exception, match="unknown field"):
        cluster.kubectl(*create, input=text.replace("failureCondition", "failCondition"))
    assert "created" in cluster.kubectl(*create, input=text)


def test_argo_fails_regressions_and_passes_no_unknown_verdict(
    argo_directory, serve, tmp_path, monkeypatch
):
    program = tmp_path / "measure"
    source = Path(__file__).with_name("argo") / "measure.go"
    subprocess.run(["go", "build", "-C", argo_directory, "-o", program, source], check=True)
    random = Random(1)
    versions = {"1.0": (1000, 60), "same": (1000, 60), "better": (500, 60), "2+x": (2000, 60)}
    sessions = [
        make_minimal_session(
            f"{version}-{n}", round(random.gauss(mean, 20)), **{"service.version": version}
        )
        for version, (mean, count) in (versions | {"few": (1000, 1)}).items()
        for n in range(count)
    ]
    # Version "half" matches the stable version, but half of its sessions lack token counts.
    for n in range(120):
        tokens = sessions[n // 2]["llm_spans"][0]["promptTokenCount"]
        sessions.append(make_minimal_session(f"half-{n}", tokens, **{"service.version": "half"}))
        if n % 2:
            del sessions[-1]["llm_spans"][0]["promptTokenCount"]
            del sessions[-1]["llm_spans"][0]["completionTokenCount"]
    file = write_sessions(tmp_path / "served" / "all.jsonl", sessions)
    server = serve(file.parent, serve_token=TOKEN)
    server.headers["Authorization"] = f"Bearer {TOKEN}"

    def get_phase(canary, **changes):
        args = {"url": server.url, "token": TOKEN, "period": "500000h", "measures": "tokens"}
        args |= {"stable": "1.0", "canary": canary, **changes}
        pairs = [f"{name}={value}" for name, value in args.items()]
        env = os.environ | {"NO_PROXY": "*"}
        return json.loads(subprocess.check_output([program, TEMPLATE, *pairs], env=env))["phase"]

    assert get_phase("2%2Bx") == get_phase("2%2Bx", measures="tokens,ConcordRounds") == "Failed"
    assert get_phase("same") == get_phase("better") == "Successful"
    assert (
        get_phase("few") == get_phase("better", measures="tokens,ConcordRounds") == "Inconclusive"
    )
    query = {"by": "service.version", "baseline": "1.0", "measure": "tokens"}
    verdicts = {
        c["group"]: c["verdict"] for c in server.json("/api/v1/compare", **query)["comparisons"]
    }
    assert (verdicts["half"], get_phase("half")) == ("no-difference", "Inconclusive")
    with monkeypatch.context() as patch:
        patch.setattr(
            "cognition_protocols.results.comparison.comparer._to_verdict", lambda *_: "changed"
        )
        assert get_phase("same") == "Inconclusive"
    assert get_phase("absent") == get_phase("1.0") == get_phase("same", stable="absent") == "Error"
    assert get_phase("same", token="wrong") == get_phase("same", measures="tokns") == "Error"
    assert get_phase("same", filters="&where=service.nam=x") == "Error"
    (file.parent / "bad.json").write_text("{oops")
    wait_until(lambda: server.json("/api/v1/sessions")["warnings"])
    assert get_phase("same") == "Inconclusive"
