"""Stands in for a container runtime, so that commands run with their real addresses and paths.

Each host has a network namespace on a private bridge, from which no route leads out. Names resolve
through one shared hosts file. A command runs as process 1, with no capabilities, on a read-only
root that holds this machine's programs in place of an image's.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import embedshard as es
import pytest
from tools import PATIENCE, ROOT, CommandError, run, tool

BUILD = Path(es.__file__).absolute().parents[2]  # The file itself is a link to its source.
SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/alternatives", "/etc/ld.so.cache"]


class Network:
    """A context manager, which ends all that was started in it."""

    def __init__(self, folder):
        self.folder = folder
        self.stack = contextlib.ExitStack()
        self._numbers = itertools.count(1)
        self._addresses = {"localhost": "127.0.0.1"}

    def __enter__(self):
        try:
            run(tool("unshare"), "--map-root-user", "--net", *bubblewrap(), "true")
        except CommandError as error:
            pytest.skip(f"needs user namespaces: {error}")
        self._enter, _ = self._hold("unshare", "--map-root-user", "--net")
        configure(self._enter, "link add hub type bridge", "link set hub up")
        return self

    def __exit__(self, *exception):
        self.stack.close()

    def _hold(self, *unshare):
        """Keeps a namespace alive. Returns the command that enters it, and its process id."""
        holder = subprocess.Popen(
            [*unshare, "sh", "-c", "echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.stack.enter_context(holder)
        holder.stdout.readline()
        flags = ["--user", "--net", "--preserve-credentials"]
        return [tool("nsenter"), f"--target={holder.pid}", *flags], holder.pid

    def add_host(self, hostname, *names):
        """Returns a host with a new address, to which the names then resolve."""
        number = next(self._numbers)
        address = f"10.0.0.{number}"
        enter, pid = self._hold(*self._enter, "unshare", "--net")
        configure(
            self._enter,
            f"link add port{number} type veth peer name eth0 netns {pid}",
            f"link set port{number} master hub up",
        )
        configure(enter, f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
        self._addresses |= dict.fromkeys([*names, hostname], address)
        # Without an answer for IPv6 too, each lookup would wait 3 s for a name server.
        lines = [f"{own} {name}\n::ffff:{own} {name}\n" for name, own in self._addresses.items()]
        (self.folder / "hosts").write_text("".join(lines))
        return Host(self, enter, hostname, address)


def configure(enter, *commands):
    run(*enter, tool("ip"), "-batch", "-", input="\n".join(commands))


def bubblewrap(*settings):
    command = [tool("bwrap"), "--unshare-user", "--unshare-pid", "--unshare-uts", "--as-pid-1"]
    command += ["--uid", "10001", "--gid", "10001", "--cap-drop", "ALL", "--die-with-parent"]
    command += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/", *settings]
    # Last, so that a volume at /tmp does not hide a checkout that is there.
    for path in [*SYSTEM, sys.base_prefix, sys.prefix, ROOT, BUILD]:
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/"]


class Host:
    """A container's address, and the mounts and environment that its commands get."""

    def __init__(self, network, enter, hostname, address):
        self._network = network
        self._enter = enter
        self._hostname = hostname
        self._mounts = []
        self.address = address
        self.environment = {
            "PATH": f"{BUILD / 'bin'}:{sys.prefix}/bin:/opt/tools:/usr/bin:/bin",
            "PYTHONPATH": str(BUILD / "python"),
        }
        self.mount(network.folder / "hosts", "/etc/hosts")

    def mount(self, source, target, writable=False):
        # A new list, so that a copy of the host has mounts of its own.
        self._mounts = [*self._mounts, "--bind" if writable else "--ro-bind", source, target]

    def add_tool(self, name):
        self.mount(tool(name), f"/opt/tools/{name}")

    def _wrapper(self):
        return [*self._enter, *bubblewrap("--hostname", self._hostname, *self._mounts)]

    def run(self, *command, **environment):
        return run(*self._wrapper(), *command, env=self.environment | environment)

    def start(self, *command):
        log = self._network.folder / f"{self._hostname}-{self.address}.log"
        process = Process(self._wrapper(), command, self.environment, log)
        self._network.stack.callback(process.close)
        return process


class Process:
    def __init__(self, wrapper, command, environment, log):
        self._log = log
        reader, writer = os.pipe()
        with log.open("a") as errors:
            self._wrapper = subprocess.Popen(
                [*wrapper, "--info-fd", str(writer), *command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[writer],
                text=True,
            )
        os.close(writer)
        with open(reader) as info:
            self._pid = json.load(info)["child-pid"]

    def log(self):
        return self._log.read_text()

    def read_line(self):
        line = self._wrapper.stdout.readline()
        assert line, f"the process ended:\n{self.log()}"
        return line.strip()

    def ask(self, line):
        print(line, file=self._wrapper.stdin, flush=True)
        return self.read_line()

    def finish(self):
        """Waits for a successful exit, and returns the rest of the standard output."""
        output, _ = self._wrapper.communicate(timeout=PATIENCE)
        assert self._wrapper.returncode == 0, self.log()
        return output

    def terminate(self):
        os.kill(self._pid, signal.SIGTERM)
        self.finish()

    def close(self):
        if self._wrapper.poll() is None:
            os.kill(self._pid, signal.SIGKILL)
        with self._wrapper:
            pass
