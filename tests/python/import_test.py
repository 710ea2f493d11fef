"""Files that other systems wrote: which tensor is the weights, and which the ids."""

import embedshard as es
import numpy as np
import pytest
from safetensors.numpy import save_file

IDS = np.array([2, 0, 1])
ROWS = np.float32([[30, 31], [10, 11], [20, 21]])


@pytest.fixture
def imported(fleet, tmp_path):
    """Returns the first column of a table after an import of these tensors."""
    table = fleet.table("t", rows=3, dim=2, optimizer=es.SGD())

    def run(tensors, tensor=None):
        save_file(tensors, tmp_path / "file")
        table.import_(tmp_path / "file", tensor=tensor)
        return table.lookup([0, 1, 2])[:, 0].tolist()

    return run


@pytest.mark.parametrize("name", ["key", "keys", "ID", "item_ids", "emb-keys", "indices"])
def test_ids_are_used_under_their_usual_names(imported, name):
    assert imported({name: IDS, "value": ROWS}) == [10, 20, 30]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "u8"])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
def test_ids_may_be_any_row_or_column_of_integers(imported, dtype, shape):
    assert imported({"key": IDS.astype(dtype).reshape(shape), "value": ROWS}) == [10, 20, 30]


@pytest.mark.parametrize(("dtype", "key"), [("i2", -2), ("u2", 65534), ("u4", 2**32 - 2)])
def test_a_keyed_table_gets_narrow_keys_with_their_signs(fleet, tmp_path, dtype, key):
    table = fleet.table("t", capacity=9, dim=2, optimizer=es.SGD())
    save_file({"key": np.array([key], dtype), "value": ROWS[:1]}, tmp_path / "file")
    table.import_(tmp_path / "file")
    assert table.ids().tolist() == [key]


def test_each_table_of_a_file_has_its_own_keys(imported):
    tensors = {"a.keys": IDS, "a.values": ROWS, "b.keys": np.array([1, 2, 0]), "b.values": ROWS}
    assert imported(tensors, "a.values") == [10, 20, 30]
    assert imported(tensors, "b.values") == [20, 30, 10]
    assert imported(tensors | {"c.weight": ROWS}, "c.weight") == [30, 10, 20]


@pytest.mark.parametrize(
    "other",
    [
        {"counts": IDS},
        {"category": np.array([1, 1, 0])},
        {"bias": np.float32([2, 0, 1])},
        {"pad_token_id": np.array([1])},
        {"position_ids": np.arange(3)[None], "head.weight": ROWS},
    ],
)
def test_vectors_that_are_not_ids_are_left_alone(imported, other):
    assert imported({"weight": ROWS} | other) == [30, 10, 20]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"vocabulary": IDS}, "'vocabulary' may hold the ids"),
        ({"item_ids": IDS, "head.weight": ROWS}, "'item_ids' may hold the ids"),
        ({"key": IDS, "index": IDS}, "'index' or 'key'"),
        ({"key": IDS[:2]}, r"'key' \(I64, \[2\]\)"),
        ({"user_id": IDS.astype("f")}, "'user_id' .F32"),
        ({"key": np.array([0, 1, 1])}, "tensor 'key'.*distinct"),
        ({"key": np.array([0, 1, 7])}, "tensor 'key'.*is 7"),
    ],
)
def test_doubtful_or_bad_ids_are_named(imported, other, message):
    with pytest.raises(ValueError, match=message):
        imported({"weight": ROWS} | other)


def test_a_whole_models_matrices_are_listed_largest_first(imported):
    model = {f"layer.{n:02}": np.zeros((2, 2), "f") for n in range(25)}
    model |= {"words": np.zeros((9, 2), "f"), "bias": np.zeros(99, "f")}
    listing = r"are 'words' \(9 x 2\), 'layer.00' .* 'layer.18' \(2 x 2\), and 6 more$"
    with pytest.raises(ValueError, match="--tensor.*" + listing):
        imported(model)
    with pytest.raises(ValueError, match="no tensor 'word'.*" + listing):
        imported(model, "word")
    with pytest.raises(ValueError, match=r"'bias' \(F32, \[99\]\), want a matrix"):
        imported(model, "bias")
