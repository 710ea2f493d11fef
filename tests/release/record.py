"""Writes recorded/ and proto/released.binpb from a release. scripts/record-release runs this.

Usage: record.py COMMIT SOURCE BUILD, with BUILD/python and tests/deploy on PYTHONPATH
"""

import hashlib
import sys
import tempfile
from pathlib import Path

import embedshard
from builds import Build
from surfaces import RECORDED, chart, metrics, package, programs, python
from tools import ROOT, run


def record(commit, source, build, scratch):
    assert Path(embedshard.__file__).is_relative_to(build.folder), "PYTHONPATH has another build"

    def folder():
        return Path(tempfile.mkdtemp(dir=scratch))

    installed, helm = package.Package(build, folder()), source / "deploy/helm"
    surfaces = {
        "python": python.describe(),
        "programs": programs.describe(build, folder()),
        "metrics": metrics.describe(build, folder()),
        "chart": chart.describe(helm, chart.settings_allowed_by(helm)),
        "package": package.describe(installed, installed.headers(), recording=True),
    }
    protos, protocol = source / "proto", ROOT / "proto/released.binpb"
    files = sorted(path.relative_to(protos) for path in protos.glob("embedshard/**/*.proto"))
    run("protoc", "-o", protocol, *files, cwd=protos)
    surfaces["protocol"] = {hashlib.sha256(protocol.read_bytes()).hexdigest()}
    surfaces["commit"] = {commit}
    for name, lines in surfaces.items():
        (RECORDED / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
        print(f"{name}.txt: {len(lines)} lines")


if __name__ == "__main__":
    commit, source, build = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        record(commit, Path(source).absolute(), Build(Path(build).absolute()), scratch)
