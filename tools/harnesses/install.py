"""Install a harness into a dedicated directory.

It gets the versions in ``constraints/<name>.txt``, or the latest release without that file.
"""

import json
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from tools.harnesses.harness import Harness

_CONSTRAINTS = Path(__file__).with_name("constraints")


def install(harness: Harness, directory: Path) -> None:
    if harness.installer == "npm":
        newest = [f"{package}@latest" for package in harness.packages]
        command = ["npm", "install", "--prefix", directory, "--no-audit", "--no-fund", *newest]
    else:
        subprocess.run([harness.python or sys.executable, "-m", "venv", directory], check=True)
        options = ["--quiet", "--upgrade", "--only-binary=:all:"]
        if (constraints := _CONSTRAINTS / f"{harness.name}.txt").exists():
            options.append(f"--constraint={constraints}")
        command = [directory / "bin/pip", "install", *options, *harness.packages]
    subprocess.run(command, check=True)


def get_bin_directory(harness: Harness, directory: Path) -> Path:
    return directory / ("node_modules/.bin" if harness.installer == "npm" else "bin")


def get_versions(harness: Harness, directory: Path) -> dict[str, str]:
    names = [re.sub(r"\[.*", "", package) for package in harness.packages]
    if harness.installer == "npm":
        manifests = {name: directory / "node_modules" / name / "package.json" for name in names}
        return {name: json.loads(path.read_text())["version"] for name, path in manifests.items()}
    site = [str(path) for path in directory.glob("lib/*/site-packages")]
    return {name: next(iter(distributions(name=name, path=site))).version for name in names}
