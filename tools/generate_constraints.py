"""Turns pip's installation report into constraints, with no addresses. `make pin` runs this."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    report, constraints = map(Path, sys.argv[1:])
    packages = json.loads(report.read_bytes())["install"]
    pins = ["{name}=={version}\n".format(**p["metadata"]) for p in packages if not p["is_direct"]]
    constraints.write_text("".join(sorted(pins, key=str.lower)), encoding="utf-8")
