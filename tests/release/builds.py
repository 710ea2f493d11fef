"""Runs the programs of one build, which may be today's or the release's."""

import contextlib
import os
import subprocess
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tools import PATIENCE


@dataclass
class Shard:
    process: subprocess.Popen
    ready: str

    def __post_init__(self):
        fields = dict(word.partition("=")[::2] for word in self.ready.split())
        self.address, self.metrics_address = fields.get("listen"), fields.get("metrics_listen")

    def scrape(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.metrics_address}/metrics", timeout=PATIENCE) as reply:
            return reply.read().decode()

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)


def environment(**variables):
    """This process's, without its settings for any fleet."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("EMBEDSHARD")}
    return kept | variables


@dataclass(frozen=True)
class Build:
    folder: Path

    def run(self, program, *words, **variables):
        command = [self.folder / "bin" / program, *words]
        options = {"capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(command, env=environment(**variables), check=False, **options)

    @contextlib.contextmanager
    def shard(self, *flags, log=None):
        """A server on the CPU and on free ports of loopback, unless `flags` say otherwise."""
        command = [self.folder / "bin/embedshard-server", *server_flags(*flags)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                ready = process.stdout.readline()
                assert ready, f"did not start: {command}"
                yield Shard(process, ready)
            finally:
                process.kill()


def server_flags(*flags):
    local = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", f"--parent_pid={os.getpid()}"]
    return [*local, "--device=cpu", "--cpu_threads=1", *flags]
