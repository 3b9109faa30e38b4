"""What `analyze` loads and starts for one small file."""

import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import cognition_protocols
from cognition_protocols.base.lazy_loading import defer_package_init, defer_regex

EXAMPLE = Path(__file__).parents[2] / "examples" / "sessions" / "both-protocols.json"
UNUSED_MODULES = {
    "asyncio",
    "cognition_protocols.protocols.declared.definition",
    "cognition_protocols.protocols.rules",
    "cognition_protocols.traces.spans.containers.otlp",
    "cognition_protocols.traces.spans.conventions",
    "cognition_protocols.traces.spans.model",
    "google.protobuf",
    "httpx2",
    "numpy",
    "psutil",
    "rich",
    "tenacity",
    "yaml",
}
PROGRAM = f"""
import sys
from cognition_protocols.cli.main import main

children = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and children.append(event))
try:
    main()
finally:
    print(sorted({UNUSED_MODULES} & set(sys.modules)), children, file=sys.stderr)
"""


def test_a_small_file_needs_no_child_process_and_no_unused_library():
    command = [sys.executable, "-c", PROGRAM, "analyze", str(EXAMPLE)]
    completed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "ConcordRounds" in completed.stdout
    assert completed.stderr == "[] []\n"


def test_every_deferred_regex_compiles():
    package = Path(cognition_protocols.__file__).parent
    for path in package.rglob("*.py"):
        if "import defer_regex" in path.read_text():
            import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
    pattern_type = type(defer_regex(""))
    patterns = [item for item in gc.get_objects() if type(item) is pattern_type]
    assert len(patterns) > 100
    for pattern in patterns:
        assert pickle.loads(pickle.dumps(pattern)).flags == pattern.flags


def test_all_threads_wait_for_a_deferred_package_init(tmp_path, monkeypatch):
    (package := tmp_path / "slow_package").mkdir()
    (package / "part.py").write_text("VALUE = 1")
    (package / "__init__.py").write_text(
        "import time\nfrom . import part\ntime.sleep(0.05)\nVALUE = part.VALUE"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(sys.modules):
        defer_package_init("slow_package")
        module = import_module("slow_package")
        assert "VALUE" not in vars(module)
        with ThreadPoolExecutor(3) as executor:
            assert list(executor.map(getattr, [module] * 3, ["VALUE"] * 3)) == [1, 1, 1]
        assert not hasattr(module, "absent")
