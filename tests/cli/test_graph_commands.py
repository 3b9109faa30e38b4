import json

from cognition_protocols.sandbox.judge import ScriptedJudge
from cognition_protocols.storage.neo4j.store import GraphStore
from tests.support.command import EXAMPLES, run_cli
from tests.support.protocols import make_pipeline


async def test_report_shows_from_the_graph_what_analyze_shows_from_files(graph):
    graph.clear()
    load_result = run_cli("load", EXAMPLES, env=graph.env)
    assert (load_result.returncode, load_result.stderr) == (0, "")
    async with GraphStore(graph.settings) as store:
        for session_id in load_result.stdout.split():
            await make_pipeline().run(store, session_id)

    assert len(load_result.stdout.split()) == 4
    from_files = run_cli("analyze", EXAMPLES, "--format", "json").stdout
    assert run_cli("report", "--format", "json", env=graph.env).stdout == from_files

    filters = ["--protocol", "concord", "--agent", "lead", "--since", "2026-11-01"]
    result = run_cli("report", "no-agreement", "absent", *filters, env=graph.env)
    assert result.stdout.startswith("CONCORD found no agreement")
    assert (result.returncode, "session 'absent'" in result.stderr) == (2, True)


def test_report_on_nothing_but_absent_sessions_keeps_the_earlier_file(graph, tmp_path):
    output_path = tmp_path / "kept.html"
    output_path.write_text("earlier")
    assert run_cli("report", "absent", "-o", output_path, env=graph.env).returncode == 2
    assert output_path.read_text() == "earlier"


def test_report_refuses_a_period_that_ends_before_it_begins(graph):
    result = run_cli("report", "--since", "1d", "--until", "7d", env=graph.env)
    assert (result.returncode, "--since must be earlier" in result.stderr) == (2, True)


def test_load_reports_the_skipped_session(graph):
    graph.clear()
    graph.query("CREATE (:Session {id: 'never-used'})")
    result = run_cli("load", EXAMPLES, env=graph.env)

    assert (result.returncode, len(result.stdout.split())) == (2, 3)
    assert "'never-used' was written by the platform" in result.stderr


def get_check_statuses(result):
    return {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}


def test_doctor_skips_what_is_not_configured():
    result = run_cli("doctor", "--format", "json")
    assert result.returncode == 0
    assert list(get_check_statuses(result).values()) == [
        "ok",
        "skipped",
        "skipped",
        "skipped",
        "skipped",
    ]


def test_doctor_reaches_every_server(neo4j_server, rabbitmq_server, cluster):
    with ScriptedJudge() as judge:
        env = neo4j_server.env | rabbitmq_server.env | cluster.env | judge.env
        result = run_cli("doctor", "--format", "json", env=env)
        assert (result.returncode, set(get_check_statuses(result).values())) == (0, {"ok"})
        assert len(judge.requests) == 1

        result = run_cli("doctor", "-n", "elsewhere", env=env | {"NEO4J_AUTH": "nobody/hunter2"})
    assert result.returncode == 3
    assert "neo4j       failed   Neo4j at" in result.stdout
    assert "serves ProtocolAnalysis in namespace elsewhere" in result.stdout
    assert "hunter2" not in result.stdout + result.stderr
