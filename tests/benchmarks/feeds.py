"""The ways in which a model gets its embeddings. Each returns an iterator and its optimizer."""

import embedshard as es
import torch
from problem import modules_of


def in_memory(workload, device):
    """No lookup at all, which no system can beat."""
    leaf = torch.randn(workload.batch, sum(t.dim for t in workload.tables), device=device)
    return iter(lambda: [leaf.detach().requires_grad_()], None), None


def packed(workload, tables, batches, prefetch=None, **options):
    """`prefetch` is None, "exact" or "stale"."""
    bags = es.torch.PackedCollection(modules_of(workload, tables)).to(batches[0].values().device)

    def outputs():
        if prefetch is None:
            yield from ([bags(batch).values()] for batch in batches)
        ahead = bags.prefetch(batches[0])
        for batch in batches[1:]:
            pooled = bags(ahead).values()
            ahead = bags.prefetch(batch, exact=prefetch == "exact")
            yield [pooled]

    return outputs(), es.torch.Optimizer(bags, **options)


def separate(workload, tables, batches, **options):
    """One `EmbeddingBag` for each table, called with two-dimensional ids."""
    bags = torch.nn.ModuleList(es.torch.EmbeddingBag(table, workload.pooling) for table in tables)
    bags.to(batches[0].values().device)
    sizes = [workload.batch * table.bag for table in workload.tables]
    inputs = [[ids.view(workload.batch, -1) for ids in b.values().split(sizes)] for b in batches]
    outputs = ([bag(ids) for bag, ids in zip(bags, own, strict=True)] for own in inputs)
    return outputs, es.torch.Optimizer(bags, **options)
