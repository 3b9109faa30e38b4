"""Every harness: one for each module in ``programs``."""

from importlib import import_module
from pathlib import Path

from tools.harnesses.harness import Harness

RECORDINGS = Path(__file__).parents[2] / "tests" / "harnesses" / "recordings"

_MODULES = [
    import_module(f"tools.harnesses.programs.{path.stem}")
    for path in sorted(Path(__file__).with_name("programs").glob("*.py"))
]
HARNESSES: dict[str, Harness] = {module.HARNESS.name: module.HARNESS for module in _MODULES}
