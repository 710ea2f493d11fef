"""A workload's step through `PackedCollection`, autograd and `Optimizer`."""

import embedshard as es
import torch
from floors import median_ms
from problem import SETS, jagged, modules_of, tables_of


def make_step(workload, tables, device):
    """Returns a function of the step's number."""
    packed = es.torch.PackedCollection(modules_of(workload, tables))
    sparse = es.torch.Optimizer(packed.to(device, getattr(torch, workload.dtype)))
    batches = [jagged(workload, number, device) for number in range(SETS)]
    with torch.no_grad():
        gradient = torch.randn_like(packed(batches[0]).values())

    def step(number):
        torch.autograd.backward(packed(batches[number % SETS]).values(), gradient)
        sparse.step()
        sparse.zero_grad()

    return step


def step_ms(fleet, workload, device, steps):
    """Returns the median, after a step with each set of ids."""
    with tables_of(fleet, workload) as tables:
        step = make_step(workload, tables, device)
        median_ms(step, device, SETS)
        return median_ms(step, device, steps)
