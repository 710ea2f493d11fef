"""The conformance cases, through every kind of module and every way to a shard."""

import json
from pathlib import Path

import embedshard as es
import pytest
import torch
from torch import nn
from twins import fleet_on, jagged_of, on_every_way

CASES = json.loads((Path(__file__).parents[2] / "conformance/cases.json").read_text())["cases"]


def optimizer_of(fields):
    kind, names = {
        "sgd": (es.SGD, ""),
        "adagrad": (es.Adagrad, "eps initial_accumulator"),
        "adam": (es.Adam, "eps beta1 beta2"),
        "rowwise_adagrad": (
            es.RowwiseAdagrad,
            "eps initial_accumulator weight_decay weight_decay_mode max_norm",
        ),
    }[fields["kind"]]
    return kind(**{name: fields[name] for name in names.split()})


class Separate(nn.ModuleDict):
    def forward(self, inputs):
        return {name: self[name](*args) for name, args in inputs.items()}


class Packed(nn.Module):
    """A collection for each kind of feature that can share a batch and an output."""

    def __init__(self, modules, inputs):
        super().__init__()
        kinds = {}
        for name, args in inputs.items():
            kind = (len(args[1]), len(args)) if len(args) > 1 else modules[name].embedding_dim
            kinds.setdefault(kind, []).append(name)
        self.names = list(kinds.values())
        self.collections = nn.ModuleList(
            es.torch.PackedCollection({name: modules[name] for name in names})
            for names in self.names
        )

    def forward(self, inputs):
        outputs = {}
        for names, collection in zip(self.names, self.collections, strict=True):
            own = {name: inputs[name] for name in reversed(names)}
            bags = {n: args[:2] if len(args) > 1 else args[0][None] for n, args in own.items()}
            weights = [args[2] for args in own.values() if len(args) > 2]
            batch = jagged_of(bags, torch.cat(weights) if weights else None)
            outputs |= collection(batch).to_dict()
        return {name: outputs[name] for name in inputs}


STYLES = {
    "separate": lambda modules, _: Separate(modules),
    "deferred": lambda modules, _: Separate(modules),
    "collection": lambda modules, _: es.torch.EmbeddingBagCollection(modules),
    "packed": Packed,
}


def arguments_of(feature, device):
    args = [torch.tensor(feature["ids"], dtype=torch.int64, device=device)]
    if feature["pooling"] != "none":
        args.append(torch.tensor(feature["offsets"], device=device))
    if feature["id_weights"] is not None:
        args.append(torch.tensor(feature["id_weights"], device=device, requires_grad=True))
    return tuple(args)


def run_case(fleet, device, style, case):
    def check(got, want):
        want = torch.tensor(want, dtype=torch.float64)
        got = got.detach().cpu().double().flatten()
        torch.testing.assert_close(
            got, want, atol=case["atol"], rtol=case["rtol"], msg=lambda m: f"{case['name']}: {m}"
        )

    tables = []
    for index, spec in enumerate(case["tables"]):
        shape = {key: spec[key] for key in ("rows", "dim", "padding_id")}
        rule = optimizer_of(spec["optimizer"])
        table = fleet.table(f"t{index}", **shape, optimizer=rule, sharding="rows")
        weights = torch.tensor(spec["weights"]).view(table.rows, table.dim)
        table.write(torch.arange(table.rows), weights=weights)
        tables.append(table)

    def module_of(feature):
        table, by_frequency = tables[feature["table"]], feature["scale_grad_by_freq"]
        if feature["pooling"] == "none":
            return es.torch.Embedding(table, by_frequency)
        return es.torch.EmbeddingBag(table, feature["pooling"], True, by_frequency)

    models, batches = [], []
    for step in case["steps"]:
        features = {f"f{index}": feature for index, feature in enumerate(step["features"])}
        batches.append({name: arguments_of(f, device) for name, f in features.items()})
        modules = {name: module_of(feature) for name, feature in features.items()}
        models.append(STYLES[style](modules, batches[-1]))
    sparse = es.torch.Optimizer(nn.ModuleList(models).to(device), defer=style == "deferred")
    for step, model, inputs in zip(case["steps"], models, batches, strict=True):
        outputs = list(model(inputs).values())
        pairs = list(zip(outputs, step["features"], strict=True))
        gradients = [torch.tensor(f["output_grad"], device=device).view(o.shape) for o, f in pairs]
        torch.autograd.backward(outputs, gradients)
        for (output, feature), args in zip(pairs, inputs.values(), strict=True):
            check(output, feature["expected_output"])
            if feature["id_weights"] is not None:
                check(args[2].grad, feature["expected_id_weight_grad"])
        for group in sparse.param_groups:
            group["lr"] = step["learning_rates"][int(group["table"][1:])]
        sparse.step()
    for table, spec in zip(tables, case["tables"], strict=True):
        state = table.read(torch.arange(table.rows))
        for field, values in state.items():
            check(values, spec[f"expected_{field}"])
        initial = torch.tensor(spec["weights"]).view(table.rows, table.dim)
        same = spec["untouched_rows"]
        assert torch.equal(state["weights"][same], initial[same]), case["name"]
        fleet.drop(table.name)


@on_every_way
@pytest.mark.parametrize("style", STYLES)
def test_every_case_passes(way_fleet, device, style):
    assert len(CASES) > 50
    for case in CASES:
        run_case(way_fleet, device, style, case)


@pytest.mark.parametrize("path", ["cuda-direct"])
def test_every_case_passes_with_a_collection_that_stays_on_the_gpu(request, path):
    for case in CASES:
        run_case(fleet_on(request, "cuda"), "cuda", "collection", case)
