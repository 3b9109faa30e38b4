"""Debian root file systems, built with debootstrap, for machines that cannot pull an image."""

import os
import shutil

import pytest

from cognition_protocols.sandbox.downloads import ensure_cached
from tests.support.chart import run_program

_EXCLUDED_PATHS = (
    "var/cache/apt/archives",
    "var/lib/apt/lists",
    "usr/share/doc",
    "usr/share/locale",
)


def build_debian_rootfs(suite, *packages):
    """Return a cached tar file of `suite` with `packages`. debootstrap starts no services."""
    if os.geteuid() or not shutil.which("debootstrap"):
        pytest.exit("this needs root, and debootstrap", 3)

    def populate_cache(directory):
        rootfs = directory / "tree"
        include = f"--include={','.join(packages)}"
        run_program("debootstrap", "--variant=minbase", include, suite, rootfs)
        exclude_flags = [f"--exclude=./{path}/*" for path in _EXCLUDED_PATHS]
        run_program("tar", "-C", rootfs, *exclude_flags, "-cf", directory / "debian.tar", ".")
        shutil.rmtree(rootfs)

    return ensure_cached("debian", [suite, *packages], populate_cache) / "debian.tar"
