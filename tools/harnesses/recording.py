"""Convert a run's output into the files that are committed."""

import json
import shutil
from pathlib import Path

from tools.harnesses import history, install, telemetry
from tools.harnesses.expected import compute_expected
from tools.harnesses.harness import Harness
from tools.harnesses.normalise import compute_fingerprint, normalise
from tools.harnesses.redact import Redactor, dumps

_SCENARIO_WITH_OTHER_FILES = "used"
NOTE = "The harness is real. The model is scripted, and its token counts are made up."


def build_recording(
    harness: Harness, name: str, run_directory: Path, install_directory: Path
) -> dict[str, str]:
    log = json.loads((run_directory / "model.json").read_text())
    redactor = Redactor(harness, [entry["request"] for entry in log], install_directory)
    history_files = history.read_conversations(harness, run_directory, redactor)
    metadata = {"note": NOTE, "harness": harness.name, "scenario": name}
    metadata |= {"versions": install.get_versions(harness, install_directory)} | compute_expected(
        log
    )
    metadata["historyFiles"] = [f"history/{path}" for path in history_files]
    if name == _SCENARIO_WITH_OTHER_FILES and harness.history_directory.startswith("~"):
        other_files = history.read_other_files(harness, run_directory, redactor)
        history_files |= {path: text for path, text in other_files.items() if text is not None}
        metadata["straysLeftOut"] = [
            f"history/{path}" for path in other_files if path not in history_files
        ]

    files = {f"history/{path}": text for path, text in history_files.items()}
    exports = telemetry.split_exports((run_directory / "otel.jsonl").read_text(), harness.keep_span)
    files["otel.jsonl"] = "".join(dumps(redactor.value(export)) + "\n" for export in exports)
    files["expected.json"] = json.dumps(metadata, indent=2) + "\n"
    return normalise(files, harness.id_patterns, now=(run_directory / "model.json").stat().st_mtime)


def save_recording(files: dict[str, str], directory: Path) -> bool:
    """Write `files` to `directory` if the recording changed, and return whether it did."""
    paths = filter(Path.is_file, directory.rglob("*"))
    before = {str(path.relative_to(directory)): path.read_text() for path in paths}
    if compute_fingerprint(before) == compute_fingerprint(files):
        return False
    shutil.rmtree(directory, ignore_errors=True)
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return True
