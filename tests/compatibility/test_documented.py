"""What the user docs of a release show keeps working.

The files in `documented` are fixed at each release. If a test here fails after a rename, restore
the documented name. Delete a line only for a deliberate break, with its step in CHANGELOG.md.
"""

import ast
import doctest
import inspect
import os
import pkgutil
import re
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest

from tests.compatibility import interface
from tests.support.http_server import run_server

DOCUMENTED = Path(__file__).with_name("documented")
STATIC_LISTERS = {
    "command": interface.list_commands,
    "variable": interface.list_variables,
    "record": interface.list_records,
    "resource": interface.list_resources,
    "chart": interface.list_chart_values,
    "prometheus": interface.list_prometheus_metrics,
    "literal": interface.list_literals,
}
HTTP_LISTERS = {"route": interface.list_routes, "mcp": interface.list_mcp_tools}

pytestmark = pytest.mark.slow


def read_lines(filename):
    texts = (path.read_text("utf-8") for path in sorted(DOCUMENTED.glob(f"*/{filename}")))
    return [line for text in texts for line in text.splitlines() if line and line[0] != "#"]


def find_missing(kind, current):
    """Return the documented lines of `kind` whose names no pair in `current` has."""
    names_by_subject = defaultdict(list)
    for subject, names in current:
        names_by_subject[subject].append(set(names))
    lines = [line for line in read_lines("interface.txt") if re.match(rf"{kind}\b", line)]
    assert lines
    missing = []
    for line in lines:
        subject, _, expected = line.removeprefix(kind).partition(":")
        candidates = names_by_subject[subject.strip()]
        absent = [set(expected.split()) - names for names in candidates]
        if all(absent):
            missing.append(f"{line} (missing: {min(absent, key=len, default='all')})")
    return missing


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    path = tmp_path_factory.mktemp("sessions") / "session.json"
    path.write_text('{"session_id": "s1"}')
    with run_server(path) as client:
        yield client


@pytest.mark.parametrize("kind", STATIC_LISTERS)
def test_documented_names_exist(kind):
    assert find_missing(kind, STATIC_LISTERS[kind]()) == []


@pytest.mark.parametrize("kind", HTTP_LISTERS)
def test_documented_routes_and_tools_exist(client, kind):
    assert find_missing(kind, HTTP_LISTERS[kind](client)) == []


def test_documented_paths_outside_the_openapi_document_exist(client):
    lines = [line.split() for line in read_lines("interface.txt") if line.startswith("path ")]
    expected = {path: int(status) for _, path, status in lines}
    assert expected
    # This waits until the files are read, before which /readyz answers 503.
    client.json("/api/v1/sessions")
    assert {path: client.get(path).status_code for path in expected} == expected


def test_a_removed_flag_is_reported():
    current = [(name, set(flags) - {"--judge"}) for name, flags in interface.list_commands()]
    assert "(missing: {'--judge'})" in find_missing("command", current)[0]


@pytest.mark.parametrize("line", read_lines("python.txt"))
def test_a_documented_python_name_accepts_the_documented_arguments(line):
    path, is_call, parameters = line.partition("(")
    value = pkgutil.resolve_name(path)
    if not is_call:
        return
    signature = inspect.signature(value)
    documented = ast.parse(f"def function({parameters}: ...").body[0].args
    positional = [argument.arg for argument in documented.posonlyargs + documented.args]
    named = [argument.arg for argument in documented.args]
    pairs = zip(documented.kwonlyargs, documented.kw_defaults, strict=True)
    keywords = {argument.arg: default for argument, default in pairs}

    # `bind` raises TypeError for an unknown argument, and for a required one that is missing.
    bound = signature.bind(*positional, **dict.fromkeys(keywords)).arguments
    assert [bound.get(name) for name in named] == named
    assert keywords.keys() <= signature.parameters.keys()
    required_count = len(positional) - len(documented.defaults)
    required_keywords = [name for name, default in keywords.items() if default is None]
    signature.bind(*positional[:required_count], **dict.fromkeys(required_keywords))


@pytest.mark.parametrize("version", sorted(path.name for path in DOCUMENTED.iterdir()))
def test_programs_that_follow_the_docs_run(version, monkeypatch):
    path = DOCUMENTED / version / "programs.txt"
    monkeypatch.chdir(interface.ROOT)
    with mock.patch.dict(os.environ):
        result = doctest.testfile(str(path), module_relative=False, verbose=False)
    assert (result.failed, result.attempted > 0) == (0, True)
