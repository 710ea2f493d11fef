"""Files as people have them give the rows that they hold, or a message with the cause."""

import zipfile

import embedshard as es
import numpy as np
import pytest
import torch
from cluster import DEVICE
from safetensors.numpy import save_file

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

IDS = np.array([7, 2, 9])
ROWS = np.arange(6, dtype="f").reshape(3, 2) / 4


def parquet(path, kind=None, **columns):
    columns = {"id": IDS, "vector": pa.array(ROWS.tolist(), kind)} | columns
    pq.write_table(pa.table(columns), path, row_group_size=2)


def npz(path, save=np.savez, **arrays):
    with path.open("wb") as file:
        save(file, **arrays)


STATE = {"model": {"items.weight": torch.tensor(ROWS), "items.ids": torch.tensor(IDS)}, "epoch": 3}
SAVERS = {
    "npz": lambda path: npz(path, ids=IDS, weight=ROWS),
    "npz, compressed": lambda path: npz(path, np.savez_compressed, keys=IDS[:, None], vectors=ROWS),
    "npz, big-endian": lambda path: npz(
        path, ids=IDS.astype(">u2"), w=np.array(ROWS, ">f8", order="F")
    ),
    "npz, with objects": lambda path: npz(path, ids=IDS, w=ROWS, notes=np.array([{}, None])),
    "torch": lambda path: torch.save(STATE, path),
    "torch, old": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "torch, bfloat16": lambda path: torch.save(
        {"ids": torch.tensor(IDS), "w": torch.nn.Parameter(torch.tensor(ROWS).bfloat16())}, path
    ),
    "parquet": parquet,
    "parquet, fixed": lambda path: parquet(path, pa.list_(pa.float32(), 2), title=["a", None, "c"]),
    "parquet, large": lambda path: parquet(path, pa.large_list(pa.float64()), count=[5, None, 1]),
}


@pytest.fixture(scope="module")
def fleet():
    with es.local_fleet(2, DEVICE, cpu_threads=1) as own:
        yield own


@pytest.fixture(params=[{"rows": 10}, {"capacity": 10}])
def table(fleet, request):
    rule = {"dim": 2, "optimizer": es.SGD(), "init": es.Constant(-1), "sharding": "rows"}
    yield fleet.table("t", **rule, **request.param)
    fleet.drop("t")


def placed(ids=IDS):
    rows = np.full((10, 2), -1, "f")
    rows[ids] = ROWS
    return rows.tolist()


@pytest.mark.parametrize("saver", SAVERS)
def test_each_format_is_known_by_its_contents(table, tmp_path, saver):
    SAVERS[saver](tmp_path / "weights.safetensors")
    table.import_(tmp_path / "weights.safetensors")
    assert table.lookup(range(10)).tolist() == placed()


def test_ids_place_rows(table, tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    torch.save(torch.tensor(ROWS), tmp_path / "a.pt")
    save_file({"w": ROWS, "other": -ROWS, "place": IDS, "ids": IDS * 0}, tmp_path / "a.safetensors")
    parquet(tmp_path / "a.parquet", place=IDS, id=IDS[::-1], other=(-ROWS).tolist())
    for name, options in [
        ("a.npy", {"ids": IDS}),
        ("a.pt", {"ids": IDS.tolist()}),
        ("a.safetensors", {"tensor": "w", "ids": "place"}),
        ("a.safetensors", {"tensor": "w", "ids": torch.tensor(IDS)}),
        ("a.parquet", {"tensor": "vector", "ids": "place"}),
    ]:
        table.write(IDS, weights=np.zeros((3, 2)))
        table.import_(tmp_path / name, **options)
        assert table.lookup(range(10)).tolist() == placed()


def cut(saver):
    def save(path):
        saver(path)
        path.write_bytes(path.read_bytes()[:-30])

    return save


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("rows.csv", "1,2")


@pytest.mark.parametrize(
    ("saver", "options", "message"),
    [
        (lambda path: npz(path, w=ROWS), {}, "no ids.*give ids="),
        (lambda path: npz(path, w=ROWS), {"ids": [1, 2]}, "2"),
        (lambda path: npz(path, w=ROWS), {"ids": [1, 2, 1]}, "want distinct ids"),
        (lambda path: npz(path, w=ROWS, place=IDS), {}, "'place' may hold the ids"),
        (lambda path: npz(path, w=ROWS, place=IDS), {"ids": "at"}, "could be 'place'"),
        (lambda path: npz(path, a=ROWS, b=ROWS), {}, "name the tensor"),
        (lambda path: npz(path, ids=IDS, w=ROWS * [1, np.nan]), {}, "nan"),
        (lambda path: npz(path, ids=IDS, w=np.ones((3, 5))), {}, "3 x 5"),
        (lambda path: npz(path, ids=IDS / 1, w=ROWS), {}, "want one integer for each"),
        (lambda path: torch.save(torch.nn.Embedding(10, 2), path), {}, "state_dict"),
        (lambda path: parquet(path, id=[1, None, 3]), {}, "'id' has no value in row 1"),
        (lambda path: parquet(path, id=["a", "b", "c"]), {}, "want one integer for each"),
        (lambda path: parquet(path, vector=[[1.0, 2], [3.0], [4.0, 5]]), {}, "1 values in row 1"),
        (lambda path: parquet(path, vector=[[1.0, 2], None, [4.0, 5]]), {}, "no value in row 1"),
        (lambda path: parquet(path, vector=["[1, 2]"] * 3), {}, "no matrix of floats"),
        (cut(parquet), {}, "cut short"),
        (cut(SAVERS["npz"]), {}, "cut short"),
        (cut(SAVERS["torch, old"]), {}, "cut short"),
        (zipped, {}, "unzip it"),
        (lambda path: save_file({"w": ROWS}, path), {"ids": [1]}, "got 1 ids, want one for each"),
    ],
)
def test_bad_files_change_no_row(table, tmp_path, saver, options, message):
    saver(tmp_path / "bad")
    with pytest.raises(es.InvalidArgumentError, match=f"{tmp_path}/bad: .*{message}"):
        table.import_(tmp_path / "bad", **options)
    assert (table.lookup(range(10)) == -1).all()


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_parquet_goes_out_and_comes_back(table, tmp_path, dtype):
    table.write(IDS, weights=ROWS)
    assert table.export(tmp_path / "t.parquet", dtype=dtype).step == 0
    assert [own.name for own in tmp_path.iterdir()] == ["t.parquet"]
    written = pq.read_table(tmp_path / "t.parquet")
    assert written["id"].to_pylist() == (sorted(IDS) if table.keyed else list(range(10)))
    assert written.schema.metadata[b"step"] == b"0"
    table.write(IDS, weights=ROWS + 1)
    table.import_(tmp_path / "t.parquet")
    assert table.lookup(range(10)).tolist() == placed()


def test_changes_in_parquet_have_an_empty_vector_for_an_id_that_has_gone(tmp_path):
    with es.local_fleet(1, DEVICE, tmp_path, in_process=True) as own:
        rule = {"dim": 2, "optimizer": es.SGD(1), "init": es.Constant(0), "time_to_live": 1}
        table = own.table("t", capacity=9, **rule)
        table.export(tmp_path / "empty.parquet")
        table.update([1], [[1.0, 1]])
        own.save("base")
        table.update([2], [[2.0, 3]])
        table.export(tmp_path / "t.parquet", since=es.open_checkpoint(tmp_path, "base"))
    assert pq.read_table(tmp_path / "empty.parquet").num_rows == 0
    rows = pq.read_table(tmp_path / "t.parquet").to_pydict()
    assert rows == {"id": [2, 1], "weight": [[-2, -3], []]}


def test_the_command_line_leaves_room_to_grow_and_names_the_way_to_read_the_rest(start, tmp_path):
    cluster, own = start(1, 1)
    save_file({"weight": ROWS, "place": IDS}, tmp_path / "a")
    cluster.cli("import", "t", f"{tmp_path}/a", "--optimizer=ftrl", "--ids=place")
    own.table("t").update(np.arange(1000), np.ones((1000, 2)))
    for name in ("npz", "torch", "torch, old", "parquet"):
        SAVERS[name](tmp_path / "b")
        assert "Python's table.import_" in cluster.cli("import", "t", f"{tmp_path}/b").stderr
