"""Runs a script in one process or under torchrun, on loopback."""

import os
import subprocess
import sys


def launch(script, *args, ranks=None, restarts=0, node=None):
    """Returns what the script printed, and fails if it does. `node` is (count, port, is_host)."""
    nodes, port, is_host = node or (1, 0, True)
    command = [sys.executable]
    if ranks is not None:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        command += ["--local-addr=127.0.0.1", f"--nnodes={nodes}", f"--rdzv-conf=is_host={is_host}"]
        command += [f"--max-restarts={restarts}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, script, *map(str, args)], env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun stop its ranks.
    assert process.returncode == 0, errors[-12000:]
    return output
