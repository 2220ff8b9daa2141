"""Runs clang-tidy on the C++ sources of a finished build, but for those known to pass.

A pass is remembered by a hash of all that it depends on: the source, the project's headers that
it includes, its flags, the checks and the pinned tools and libraries.

    python scripts/tidy.py [files]    Only the sources that are, or include, one of these.
"""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
PASSES = BUILD / "tidy"
SETTINGS = [ROOT / ".clang-tidy", ROOT / "environment.yml", ROOT / "environments/lint.yml"]


def inputs_by_object() -> dict[Path, list[Path]]:
    """The files of this checkout that each object was compiled from, as Ninja recorded them."""
    listing = subprocess.check_output(["ninja", "-C", BUILD, "-t", "deps"], text=True)
    environments = str((ROOT / ".env").resolve())
    inputs = {}
    for record in listing.strip().split("\n\n"):
        heading, *lines = record.splitlines()
        names = (line.strip() for line in lines)
        own = [(BUILD / name).resolve() for name in names if not name.startswith(environments)]
        inputs[BUILD / heading.partition(": #deps")[0]] = own
    return inputs


def passes(source: Path, command: str, inputs: list[Path]) -> bool:
    digest = hashlib.sha256(command.encode())
    for path in SETTINGS + inputs:
        digest.update(path.read_bytes())
    verdict = PASSES / digest.hexdigest()
    if verdict.exists():
        return True

    tidy = subprocess.run(
        ["clang-tidy", "--quiet", "-p", BUILD, source], capture_output=True, text=True, check=False
    )
    print(f"clang-tidy {source.relative_to(ROOT)}", flush=True)
    if tidy.returncode != 0:
        print(tidy.stdout or tidy.stderr, flush=True)
        return False
    verdict.touch()
    return True


def main() -> int:
    wanted = {Path(name).resolve() for name in sys.argv[1:]}
    inputs = inputs_by_object()
    PASSES.mkdir(exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        checks = []
        for entry in json.loads((BUILD / "compile_commands.json").read_text()):
            source = Path(entry["file"])
            if source.suffix != ".cc" or source.is_relative_to(BUILD):
                continue
            files = inputs[BUILD / entry["output"]]
            if not wanted or wanted.intersection(files):
                checks.append(threads.submit(passes, source, entry["command"], files))
    return 0 if all(check.result() for check in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
