"""What a step would cost with none of our host code, in milliseconds."""

import collections
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from embedshard._programs import find

# FBGEMM 1.6.0's bounds check, lookup and update in one process, as recorded on an H100.
FBGEMM_STEP_MS = {
    "sequence": 0.268,
    "mortgage": 0.807,
    "group55": 0.254,
    "tbe": 0.415,
    "criteo-1hot": 0.369,
    "dlrm-v2": 1.038,
    "dlrm-v2-half": 1.004,
    "uniform": 2.637,
    "hot-row": 0.282,
}


def median_ms(step, device, steps):
    """Times `step(number)`, and then a wait for the device."""
    times = []
    for number in range(steps):
        start = time.perf_counter()
        step(number)
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx, parameter):
        return torch.ones((55, 512, 64), device=parameter.device)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.new_zeros(1)


class _Idle(torch.optim.Optimizer):
    def step(self):
        pass


def _idle_step(device):
    parameter = torch.zeros(1, device=device, requires_grad=True)
    optimizer, gradient = _Idle([parameter], {}), torch.ones((55, 512, 64), device=device)

    def step(_):
        torch.autograd.backward(_Node.apply(parameter), gradient)
        optimizer.step()
        parameter.grad = None

    return step


def autograd_floor(device, steps=300):
    """A step through a Python autograd node and an optimizer that do no work."""
    return median_ms(_idle_step(device), device, steps)


def autograd_floor_around(work_ms, device, steps=1000):
    """That step after a busy wait, which is counted. Autograd's thread sleeps longer between steps.

    A host may be slow to wake a core that has slept, and then this is more than the sum of the two.
    """
    idle_step = _idle_step(device)

    def step(number):
        until = time.perf_counter() + work_ms / 1e3
        while time.perf_counter() < until:
            pass
        idle_step(number)

    return median_ms(step, device, steps)


def kernels(device, names, batch_scale):
    """Each workload's lookup and update, from `kernel_benchmark`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.json")
        flags = [f"--device={device}", f"--workloads={','.join(names)}", f"--json={path}"]
        flags += ["--verify=false", f"--batch_scale={batch_scale}"]
        subprocess.run([find("kernel_benchmark"), *flags], check=True, stdout=subprocess.PIPE)
        figures = json.loads(path.read_text())["workloads"]
    return {name: (one["lookup_us"] + one["update_us"]) / 1e3 for name, one in figures.items()}


def transfers(device, *flags):
    """Each workload's bytes between two processes on a GPU, and "no-payload". A CPU has none."""
    if device == "cpu":
        return collections.defaultdict(float)
    lines = subprocess.check_output([find("transfer_floor"), *flags], text=True).splitlines()
    return {name: float(ms) for name, ms, _ in map(str.split, lines)}
