import re
import shlex

from tests.support.command import ROOT, run_cli
from tools import generate_configuration

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]


def test_the_configuration_reference_is_current():
    assert generate_configuration.PAGE.read_text() == generate_configuration.render(), (
        "run: make generate"
    )
    assert run_cli("doctor").stdout in generate_configuration.INTRODUCTION


def test_the_configuration_reference_has_every_settings_class():
    source = "".join(path.read_text() for path in (ROOT / "operator").rglob("*.py"))
    documented = [settings.__name__ for settings in generate_configuration.iter_settings_classes()]
    assert sorted(re.findall(r"class (\w+)\(Settings\)", source)) == sorted(documented)


def test_every_variable_that_the_docs_and_messages_name_exists():
    known_variables = set(re.findall(r"COGNITION_PROTOCOLS_\w+", generate_configuration.render()))
    for path in [*PAGES, *(ROOT / "operator").rglob("*.py")]:
        mentioned_variables = re.findall(
            r"\bCOGNITION_PROTOCOLS_[A-Z0-9_]*[A-Z]\b", path.read_text()
        )
        assert set(mentioned_variables) <= known_variables, path


def test_relative_links_resolve():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []


def test_pages_named_in_source_and_manifests_exist():
    patterns = ["Makefile", "manifests/**/*.yaml", "benchmarks/*.py", "tools/*.py"]
    references = {
        name
        for pattern in [*patterns, "operator/**/*.py"]
        for path in ROOT.glob(pattern)
        for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())
    }
    assert references
    assert [name for name in references if not (ROOT / name).exists()] == []


def test_the_tutorial_shows_real_output(tmp_path):
    tutorial = (ROOT / "docs/getting-started.md").read_text()
    examples = re.findall(r"(?s)```console\n\$ cognition-protocols (.*?)\n(.*?)```", tutorial)
    assert len(examples) == 2
    paths = {"report.html": tmp_path / "report.html"}
    for command, expected in examples:
        arguments = [
            ROOT / word if word.startswith("examples/") else paths.get(word, word)
            for word in shlex.split(command)
        ]
        result = run_cli(*arguments)
        for part in expected.split("...\n"):
            assert part in result.stdout + result.stderr
