"""Records the named harnesses, or all of them. `make record` runs this."""

import subprocess
import sys

import platformdirs

from tools.harnesses import install, isolation, page, recording
from tools.harnesses.catalog import HARNESSES, RECORDINGS
from tools.harnesses.harness import Harness
from tools.harnesses.scenarios import NAMES

_CACHE = platformdirs.user_cache_path("cognition-protocols") / "harnesses"


def record_harness(harness: Harness) -> None:
    install_directory = _CACHE / harness.name
    install.install(harness, install_directory)
    for name in NAMES:
        run = _CACHE / "runs" / harness.name / name
        isolation.run_isolated(
            harness, name, install.get_bin_directory(harness, install_directory), run
        )
        files = recording.build_recording(harness, name, run, install_directory)
        changed = recording.save_recording(files, RECORDINGS / harness.name / name)
        print(f"{harness.name}/{name}: {'changed' if changed else 'unchanged'}", flush=True)


def main(names: list[str]) -> str | None:
    if unknown := set(names) - HARNESSES.keys():
        return f"no harness {', '.join(sorted(unknown))}; choose from {', '.join(HARNESSES)}"
    failed = []
    for name in names or HARNESSES:
        try:
            record_harness(HARNESSES[name])
        except (subprocess.SubprocessError, FileNotFoundError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            failed.append(name)
    page.PAGE.write_text(page.render())
    return f"not recorded: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
