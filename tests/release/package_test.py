"""A C++ program written against the release builds against today's install, and runs."""

import contextlib
import subprocess

import pytest
from builds import Build, environment
from surfaces import broken, package, released
from tools import PATIENCE


@pytest.fixture(scope="module")
def installed(today, tmp_path_factory):
    return package.Package(today, tmp_path_factory.mktemp("installed"))


def complaints(installed, folder):
    """Builds and runs the program. Returns what went wrong, or nothing."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = ["cmake", "--build", installed.project, "--parallel", "1"]
    ended = subprocess.run(command, check=False, **options)
    if ended.returncode == 0:
        programs, flags = Build(installed.prefix), ["--shard_count=2", f"--checkpoint_dir={folder}"]
        with programs.shard(*flags) as first, programs.shard(*flags, "--shard_index=1") as second:
            command = [installed.project / "outside", f"{first.address},{second.address}", folder]
            options |= {"env": environment(), "timeout": PATIENCE}
            ended = subprocess.run(command, check=False, **options)
    return f"exit status {ended.returncode}\n{ended.stdout}" if ended.returncode else ""


@contextlib.contextmanager
def edited(installed, old, new):
    paths = (installed.prefix / "include").rglob("*.h")
    [(path, text)] = [(path, text) for path in paths if old in (text := path.read_text())]
    path.write_text(text.replace(old, new))
    try:
        yield
    finally:
        path.write_text(text)


def test_every_include_path_still_gives_its_names(installed):
    before = released("package")
    headers = package.headers_in(before)
    assert broken(before, package.describe(installed, headers)) == []
    together = "".join(f"#include <{header}>\n" for header in reversed(headers))
    ended = installed.compile(together, "-fsyntax-only")
    assert ended.returncode == 0, ended.stderr


def test_the_program_builds_and_gets_the_same_results(installed, tmp_path):
    report = complaints(installed, tmp_path)
    assert not report, report


def test_a_header_that_has_lost_a_name_is_noticed(installed):
    header = "embedshard/kernels/pooling.h"
    before = {line for line in released("package") if header in line}
    with edited(installed, "enum class Pooling :", "enum class Combiner :"):
        report = broken(before, package.describe(installed, [header]))
    assert report == [f"no longer true: <{header}>: gives Pooling"]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("types.cc", "int keep = 0;", "int64_t keep = 0;"),
        ("types.cc", "int keep = 0;", "std::string more; int keep = 0;"),
        ("calls.cc", "absl::Status Leave() const;", "absl::Status Leave(bool now) const;"),
    ],
)
def test_a_changed_declaration_is_noticed(installed, file, old, new):
    with edited(installed, old, new):
        source = f'#include "{package.PROJECT / file}"'
        ended = installed.compile(source, "-fsyntax-only")
    assert ended.returncode != 0 and f"{file}:" in ended.stderr
