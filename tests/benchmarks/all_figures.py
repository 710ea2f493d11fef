"""Runs the benchmarks behind the manual's GPU figures, one at a time, and writes one JSON file.

The file is written again after each, and a part that it already has is kept unless it is named in
--parts. So a run that is cut short can be finished later.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import embedshard as es
from embedshard._programs import find

# Each part's program, and its arguments beside --device.
PARTS = {
    "kernels": ["kernel_benchmark"],
    "keyed": ["keyed_benchmark"],
    "eviction": ["eviction_benchmark", "--rows=200000000"],
    "steps": ["step_targets.py"],
    "stages": ["fleet_step.py", "group55", "dlrm-v2"],
    "resizes": ["resize_targets.py"],
    "replicas": ["replica_targets.py"],
    "saves": ["save_targets.py"],
    "checkpoints": ["checkpoint_speed.py"],
    "scaling": ["fleet_scaling.py", "--sharding=rows"],
    "host_tier": ["host_tier.py", "--warm=45", "--steps=25"],
    "lanes": ["lane_load.py"],
}


def run(program, *arguments):
    """Returns a benchmark's figures, or the lines of its table if it has no JSON."""
    script = program.endswith(".py")
    command = [sys.executable, Path(__file__).with_name(program)] if script else [find(program)]
    with tempfile.NamedTemporaryFile("r") as file:
        if program == "kernel_benchmark":
            arguments = [*arguments, f"--json={file.name}"]
        printed = subprocess.check_output([*command, *arguments], text=True)
        if program.endswith("_targets.py") or program == "kernel_benchmark":
            return json.loads(file.read() or printed)
    return printed.splitlines()


def missed(figures, path=""):
    """Yields the targets that were not met."""
    if not isinstance(figures, dict):
        return
    if figures.get("met") is False:
        yield f"{path}: {figures['value']}, want {figures.get('at_most', figures.get('at_least'))}"
    for name, part in figures.items():
        yield from missed(part, f"{path}/{name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    parser.add_argument("--device", default="cuda:0")
    args = parser.parse_args()
    results = json.loads(args.file.read_text()) if args.file.exists() else {}
    failed = []
    for name in args.parts or [name for name in PARTS if name not in results]:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        start = time.monotonic()
        try:
            figures = run(*PARTS[name], f"--device={args.device}")
        except subprocess.CalledProcessError:
            failed.append(name)
            continue
        seconds = round(time.monotonic() - start)
        facts = {"version": es.__version__, "device": args.device, "seconds": seconds}
        results[name] = {**facts, "figures": figures}
        args.file.write_text(json.dumps(results, indent=1))
    for line in missed(results):
        print("missed", line)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
