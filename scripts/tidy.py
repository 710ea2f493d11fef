"""Runs clang-tidy on C++ files, except those that have passed before with the same inputs.

A header is checked through the compiled files that include it. A pass is remembered under a hash
of the tool, its settings, the compile command and every file that the compiler reads. Paths are
hashed relative to the checkout, so clones share what they have checked.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "embedshard" / "tidy"
# The commands are GCC's, and GCC reports the compiler warnings. Only Clang can check the locks.
TIDY = ["clang-tidy-19", "--quiet", "--extra-arg=-Wno-everything", "--extra-arg=-Wthread-safety"]
UNLOCKED = """
#include "base/mutex.h"
embedshard::Mutex mutex;
int count ABSL_GUARDED_BY(mutex);
int Count() { return count; }
"""


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: Path
    directory: Path
    command: tuple[str, ...]  # Without its output file.


def read_units(build: Path) -> list[Unit]:
    """Returns the project's own C++ files in the build: not generated ones, and not CUDA."""
    units = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.suffix == ".cc" and not source.is_relative_to(build):
            command = shlex.split(entry["command"])
            output = command.index("-o")
            del command[output : output + 2]
            units[source] = Unit(source, Path(entry["directory"]), tuple(command))
    return list(units.values())


def list_inputs(unit: Unit) -> list[Path]:
    """Returns the source and all that it includes. The compiler prints why if it cannot."""
    rule = subprocess.check_output([*unit.command, "-M"], cwd=unit.directory, text=True)
    _target, *names = shlex.split(rule.replace("\\\n", " "))
    return [unit.directory / os.path.normpath(name) for name in names]


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def tool_version() -> str:
    return subprocess.check_output([TIDY[0], "--version"], text=True).strip().splitlines()[0]


def pass_marker(unit: Unit, inputs: list[Path], build: Path) -> Path:
    """Returns the file that exists if clang-tidy has passed on exactly these inputs."""
    settings = [path for up in unit.source.parents if (path := up / ".clang-tidy").exists()]
    files = [f"{path} {digest(path)}" for path in [*settings, *inputs]]
    text = "\n".join([tool_version(), *TIDY, *unit.command, *files])
    text = text.replace(str(build), "BUILD").replace(str(ROOT), "ROOT")
    return CACHE / hashlib.sha256(text.encode()).hexdigest()


def check(unit: Unit, marker: Path, build: Path) -> bool:
    result = subprocess.run(
        [*TIDY, f"-p={build}", str(unit.source)], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        errors = re.sub(r"(?m)^\d+ warnings? generated\.\n", "", result.stderr)
        print(result.stdout + errors, end="", flush=True)
        return False
    marker.touch()
    return True


def checks_locks() -> bool:
    """Returns whether these settings fail a read without its lock."""
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as file:
        print(UNLOCKED, file=file, flush=True)
        command = [*TIDY, f"--config-file={ROOT / '.clang-tidy'}", file.name, "--", f"-I{ROOT}"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode != 0 and "requires holding mutex" in result.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a built CMake folder")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    build = args.build.resolve()
    wanted = {file.resolve() for file in args.files}
    CACHE.mkdir(parents=True, exist_ok=True)
    if not checks_locks():
        print("clang-tidy: its settings no longer check the lock annotations")
        return 1

    units = read_units(build)
    for source in sorted(wanted - {unit.source for unit in units}):
        if source.suffix == ".cc":
            print(f"clang-tidy: {source} is not part of this build, so it is not checked")
    if all(file.suffix == ".cc" for file in wanted):
        units = [unit for unit in units if unit.source in wanted]

    with ThreadPoolExecutor(args.jobs) as pool:
        markers = {
            unit: pass_marker(unit, inputs, build)
            for unit, inputs in zip(units, pool.map(list_inputs, units), strict=True)
            if unit.source in wanted or not wanted.isdisjoint(inputs)
        }
        stale = [unit for unit, marker in markers.items() if not marker.exists()]
        print(
            f"clang-tidy: {len(stale)} to check, {len(markers) - len(stale)} unchanged", flush=True
        )
        passed = list(pool.map(lambda unit: check(unit, markers[unit], build), stale))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
