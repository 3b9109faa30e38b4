"""Programs from conda-forge."""

import asyncio
import os
import re
import sys
from pathlib import Path

lazy import rattler

from cognition_protocols.sandbox.downloads import ensure_cached, run_downloader


def conda_tools(*pins: str) -> Path:
    """Install ``pins``, such as ``"actionlint=1.7.7"``, and return their ``bin`` directory."""
    name = re.split(r"[^\w.-]", pins[0])[0]

    # Install in a subprocess, which Ctrl-C can interrupt and which has its own event loop.
    def run_installer(directory: Path) -> None:
        command = [sys.executable, "-P", "-u", "-m", __name__, str(directory), *pins]
        run_downloader(
            name, command, directory, lambda log: log.strip().rpartition("\n")[2] or "resolving"
        )

    return ensure_cached(name, pins, run_installer) / "bin"


def _count_installed_packages(directory: Path) -> int:
    return len(list(directory.glob("conda-meta/*.json")))


async def _install_packages(directory: Path, pins: list[str]) -> None:
    cache_directory = directory.parent / "conda"
    records = await rattler.solve(
        ["conda-forge"],
        pins,
        gateway=rattler.Gateway(cache_dir=cache_directory / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    size = sum(record.size or 0 for record in records)
    install_task = asyncio.ensure_future(
        rattler.install(
            records, directory, cache_dir=cache_directory / "packages", show_progress=False
        )
    )
    while not install_task.done():
        installed_count = _count_installed_packages(directory)
        print(f"{installed_count} of {len(records)} packages, {size / 1e6:.0f} MB in all")
        await asyncio.wait([install_task], timeout=1)
    install_task.result()


if __name__ == "__main__":
    try:
        asyncio.run(_install_packages(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:  # rattler's errors have no common base.
        sys.exit(str(error))
    # rattler's threads can outlive interpreter shutdown, and then abort the process.
    os._exit(0)
