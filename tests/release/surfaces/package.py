"""The installed C++ package: its programs, its include paths, and what each path defines."""

import json
import re
import shlex
import subprocess
from pathlib import Path

from tools import run

PROJECT = Path(__file__).parents[1] / "outside_project"
# What a header defines outside any class, which clang-format leaves unindented.
DEFINITION = re.compile(
    r"^(?:(?:struct|class|enum class) (\w+)[^;\n]*\{|using (\w+) =|#define (\w+))", re.MULTILINE
)
OWN_USE = {"EMBEDSHARD_HOST_DEVICE", "ES_CONCAT", "ES_CONCAT_INNER"}


def names_in(text):
    return {"".join(groups) for groups in DEFINITION.findall(text)} - OWN_USE


class Package:
    """An install of a build, and the outside project configured against it."""

    def __init__(self, build, folder):
        self.prefix, self.project = folder / "prefix", folder / "project"
        run("cmake", "--install", build.folder, "--prefix", self.prefix)
        options = f"-DCMAKE_PREFIX_PATH={self.prefix}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
        run("cmake", "-S", PROJECT, "-B", self.project, "-G", "Ninja", *options)
        [first, *_] = json.loads((self.project / "compile_commands.json").read_text())
        words = shlex.split(first["command"])
        self.compiler = words[: words.index("-o")]

    def headers(self):
        include = self.prefix / "include"
        return [str(path.relative_to(include)) for path in include.rglob("*.h")]

    def compile(self, source, *flags):
        command = [*self.compiler, *flags, "-x", "c++", "-"]
        return subprocess.run(command, input=source, capture_output=True, text=True, check=False)


def headers_in(lines):
    return sorted({line.split(">")[0][1:] for line in lines if line.startswith("<")})


def describe(package, headers, recording=False):
    """A header may later give its names through others, so a record has only its own."""
    lines = {f"bin/{path.name}: is installed" for path in (package.prefix / "bin").iterdir()}
    for header in headers:
        expanded = package.compile(f"#include <{header}>", "-E", "-dD")
        if expanded.returncode == 0:
            text = (package.prefix / "include" / header).read_text() if recording else None
            lines.add(f"<{header}>: can be included")
            lines.update(f"<{header}>: gives {name}" for name in names_in(text or expanded.stdout))
    return lines
