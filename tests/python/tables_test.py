import copy
import json
from pathlib import Path

import embedshard as es
import numpy as np
import pytest

CASES = json.loads((Path(__file__).parents[1] / "conformance/cases.json").read_text())["cases"]
OPTIMIZERS = {
    "rowwise_adagrad": es.RowwiseAdagrad,
    "adagrad": es.Adagrad,
    "sgd": es.SGD,
    "adam": es.Adam,
}


def optimizer_of(fields):
    kind = OPTIMIZERS[fields["kind"]]
    return kind(**{name: value for name, value in fields.items() if hasattr(kind, name)})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_conformance(fleet, case):
    def check(got, expected):
        np.testing.assert_allclose(got.ravel(), expected, rtol=case["rtol"], atol=case["atol"])

    tables = []
    for index, spec in enumerate(case["tables"]):
        table = fleet.table(
            f"t{index}",
            rows=spec["rows"],
            dim=spec["dim"],
            optimizer=optimizer_of(spec["optimizer"]),
            padding_id=spec["padding_id"],
            sharding="rows",
        )
        table.write(range(table.rows), weights=np.reshape(spec["weights"], (-1, table.dim)))
        tables.append(table)

    for step in case["steps"]:
        features, gradients = [], []
        for spec in step["features"]:
            table = tables[spec["table"]]
            offsets = None if spec["pooling"] == "none" else spec["offsets"]
            weights = spec["id_weights"]
            options = (spec["pooling"], weights, spec["scale_grad_by_freq"], weights is not None)
            features.append(es.Feature(table, spec["ids"], offsets, *options))
            gradients.append(np.float32(spec["output_grad"]).reshape(-1, table.dim))
        outputs = [np.full_like(gradient, np.nan) for gradient in gradients]
        saved = fleet.lookup(features, outputs, save=True)
        for index, spec in enumerate(step["features"]):
            check(outputs[index], spec["expected_output"])
            if spec["id_weights"] is not None:
                result = np.full(len(spec["ids"]), np.nan, np.float32)
                fleet.per_sample_weight_gradients(saved[index], gradients[index], result)
                check(result, spec["expected_id_weight_grad"])
        rates = {f"t{s['table']}": step["learning_rates"][s["table"]] for s in step["features"]}
        fleet.update(saved, gradients, lr=rates)

    for table, spec in zip(tables, case["tables"], strict=True):
        state = table.read(range(table.rows))
        fields = ("weights", "accumulator", "exp_avg", "exp_avg_sq")
        assert set(state) == {field for field in fields if f"expected_{field}" in spec}
        for field, values in state.items():
            check(values, spec[f"expected_{field}"])


@pytest.mark.parametrize(
    ("optimizer", "init"),
    [
        (es.RowwiseAdagrad(0.05, weight_decay=0.1, weight_decay_mode="l2"), es.Normal(1, 0.3)),
        (es.Adagrad(initial_accumulator=0.1), es.Uniform(-0.1, 0.2)),
        (es.SGD(0.3), es.Constant(0.7)),
        (es.Adam(beta1=0.8), es.Normal()),
    ],
)
def test_attaching_gives_back_the_definition(fleet, optimizer, init):
    wanted = es.TableDefinition("t", 9, 3, optimizer, "bfloat16", 2, "rows", init, 2**64 - 1)
    fleet.table(**vars(wanted))
    with es.connect(fleet.addresses.split(",")[::-1]) as other:
        assert other.table("t").definition == wanted
        assert other.table(**vars(wanted)).definition == wanted
        assert other.tables() == {"t": wanted}
        with pytest.raises(ValueError, match="dim 3, not 4"):
            other.table(**vars(wanted) | {"dim": 4})


def test_update_by_hand(fleet):
    table = fleet.table("t", rows=4, dim=2, optimizer=es.RowwiseAdagrad(0.5), init=es.Constant(1))
    table.write([3], accumulator=[7.0])
    table.update([3, 0], [[6.0, 6.0]], offsets=[0, 2], lr=2)  # A mean gives each row 3.
    state = table.read([0, 1, 3])
    assert state["accumulator"].tolist() == [9, 0, 16]
    np.testing.assert_allclose(state["weights"][:, 0], [-1, 1, -0.5], rtol=1e-6)


def test_a_dropped_table_is_not_found(fleet):
    table = fleet.table("t", rows=4, dim=2, optimizer=es.SGD())
    assert copy.deepcopy(table) is table
    fleet.drop("t")
    for call in (lambda: table.lookup([0]), lambda: fleet.table("t"), lambda: fleet.drop("t")):
        with pytest.raises(es.Error, match="'t'") as caught:
            call()
        assert caught.value.code == "NOT_FOUND"
