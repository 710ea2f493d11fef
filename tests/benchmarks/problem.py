"""A workload as tables on a fleet and tensors on a device."""

import contextlib
import dataclasses
import functools

import embedshard as es
import embedshard.torch
import torch
from sizing import is_large
from workloads import ids

SETS = 4  # Of ids, which take turns.


def scaled(workload, rows=1.0, batch=1.0):
    """Returns the workload with its tables' rows, and its batch, multiplied."""

    def shrunk(table):
        count = max(int(table.rows * rows), 1)
        return dataclasses.replace(table, rows=count, distinct=min(table.distinct, count))

    tables = tuple(map(shrunk, workload.tables))
    return dataclasses.replace(workload, tables=tables, batch=max(int(workload.batch * batch), 1))


def create_tables(fleet, workload, gpu_share=None, sharding="auto"):
    """`gpu_share` gives each table a GPU budget of that share of its float32 weights.

    `sharding` is for the large tables.
    """
    tables = []
    for index, table in enumerate(workload.tables):
        options = {"optimizer": es.RowwiseAdagrad(), "dtype": workload.dtype}
        if is_large(workload, table):
            options["sharding"] = sharding
        if gpu_share is not None:
            options["gpu_budget_bytes"] = int(gpu_share * table.rows * table.dim * 4)
        tables.append(fleet.table(f"t{index}", rows=table.rows, dim=table.dim, **options))
    return tables


@functools.lru_cache(maxsize=SETS)
def drawn(workload, step, device):
    """Returns each table's ids."""
    return [
        torch.from_numpy(ids(workload, index, step)).to(device).view(-1)
        for index in range(len(workload.tables))
    ]


def modules_of(workload, tables):
    """Returns a module for each table, by name. A bag takes its offsets with the last."""
    return {
        table.name: es.torch.Embedding(table)
        if workload.pooling == "none"
        else es.torch.EmbeddingBag(table, workload.pooling, include_last_offset=True)
        for table in tables
    }


def jagged(workload, step, device):
    """Returns all of one step's ids, under the names that `create_tables` gives."""
    lengths = torch.tensor([table.bag for table in workload.tables], device=device)
    offsets = torch.nn.functional.pad(lengths.repeat_interleave(workload.batch).cumsum(0), (1, 0))
    keys = [f"t{index}" for index in range(len(workload.tables))]
    return es.torch.Jagged(keys, torch.cat(drawn(workload, step, device)), offsets)


@contextlib.contextmanager
def tables_of(fleet, workload):
    """Creates the tables, and drops them afterwards."""
    tables = create_tables(fleet, workload)
    yield tables
    for table in tables:
        fleet.drop(table.name)


class Problem:
    """One trainer's ids, outputs and gradients. Each rank has ids of its own."""

    def __init__(self, workload, tables, device, rank=0):
        self.workload, self.tables = workload, tables
        pooled = workload.pooling != "none"
        options = [
            (torch.arange(workload.batch + 1, device=device) * t.bag, workload.pooling)
            if pooled
            else ()
            for t in workload.tables
        ]
        self.features = [
            [
                es.Feature(table, own, *rest)
                for table, own, rest in zip(
                    tables, drawn(workload, rank * SETS + step, device), options, strict=True
                )
            ]
            for step in range(SETS)
        ]
        kind = {"dtype": getattr(torch, workload.dtype), "device": device}
        self.outputs = [
            torch.empty(workload.batch * (1 if pooled else t.bag), t.dim, **kind)
            for t in workload.tables
        ]
        self.gradients = [torch.randn_like(output) for output in self.outputs]

    def step(self, writer, number):
        """A lookup and an acknowledged update."""
        saved = self.tables[0].fleet.lookup(self.features[number % SETS], self.outputs, save=True)
        writer.step(saved, self.gradients)
