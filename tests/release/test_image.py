"""The image by itself. Only `make test-image` runs this file."""

import json

import pytest

from tests.support.command import ROOT

pytestmark = pytest.mark.extended


def test_image_user_cannot_modify_the_code(podman, image):
    assert podman.run("--entrypoint=id", image, "-u") == "65532\n"
    writable = ("/opt", "!", "-type", "l", "(", "!", "-user", "root", "-o", "-perm", "/022", ")")
    assert podman.run("--entrypoint=find", image, *writable) == ""


def test_image_has_pinned_dependencies_and_no_dev_tools(podman, image):
    installed = set(podman.run("--entrypoint=pip", image, "list", "--format=freeze").split())
    unpinned = installed - set((ROOT / "constraints.txt").read_text().split())
    assert get_package_names(unpinned) <= {"cognition-protocols", "pip", "setuptools"}
    assert "kopf" in get_package_names(installed)
    assert not get_package_names(installed) & {
        "hatchling",
        "playwright",
        "py-rattler",
        "pytest",
        "ruff",
    }


def test_image_analyses_a_session_offline(podman, image):
    session = (ROOT / "examples" / "sessions" / "both-protocols.json").read_text("utf-8")
    (result,) = json.loads(podman.run(image, "analyze", "--format=json", "-", input=session))[
        "sessions"
    ]
    assert result["protocolsActivated"] == ["accord", "concord"]


def test_image_compiles_no_module_at_start(podman, image):
    script = (
        "from importlib.machinery import SourceFileLoader\n"
        "SourceFileLoader.source_to_code = lambda self, *_, **__: exit(f'compiled {self.path}')\n"
        "import cognition_protocols.kube.operator\n"
        "print('imported')"
    )
    assert podman.run("--entrypoint=python", image, "-c", script) == "imported\n"


def test_image_includes_the_direct_worker(podman, image):
    entrypoint = "--entrypoint=cognition-protocols-worker-cli"
    assert podman.run(entrypoint, image, "--test") == "I'm Alive\n"


def get_package_names(pins):
    return {pin.partition("==")[0] for pin in pins}
