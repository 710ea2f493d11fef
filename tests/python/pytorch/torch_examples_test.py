"""The examples and the guide's code, run as a user would."""

import gzip
import importlib
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import embedshard as es
import embedshard.torch
import pytest
import torch
from launch import launch
from manual import samples
from scrape import lookups

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples/pytorch"


def numbers(output):
    return [float(number) for number in re.findall(r"\d\.\d{4}", output)]


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), ("cuda", None)])
def test_dlrm_learns_generated_clicks(monkeypatch, device, ranks):
    monkeypatch.delenv("EMBEDSHARD_ADDRESSES", raising=False)
    monkeypatch.setenv("PYTHONWARNINGS", "error:table '")  # How the package's warnings begin.
    auc, _ = numbers(launch(EXAMPLES / "dlrm.py", f"--device={device}", ranks=ranks))
    assert auc > 0.7  # Without the tables it would be 0.5.


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("clicks", ["generated", "criteo"])
def test_two_experiments_outgrow_their_tables_and_are_served_from_int8_changes(device, clicks):
    arguments = ["--device=cpu" if device == "cpu" else "--device=cuda:0"]
    if clicks == "criteo":
        if not os.environ.get("EMBEDSHARD_TEST_DATA"):
            pytest.skip("needs $EMBEDSHARD_TEST_DATA")
        arguments.append(f"{os.environ['EMBEDSHARD_TEST_DATA']}/criteo_sample.tsv.gz")
    output = launch(EXAMPLES / "experiments.py", *arguments)
    results = re.findall(r"capacity (\d+), AUC (\S+), served (\S+)", output)
    assert len(results) == 2
    for capacity, trained, served in results:
        assert int(capacity) > 2000
        assert float(trained) > 0.68
        assert abs(float(trained) - float(served)) <= 0.002
    sent, held = map(int, re.findall(r"sends (\d+) of (\d+)", output)[-1])
    assert sent < held


def test_keyed_dlrm_recovers_unattended_from_a_killed_shard(tmp_path):
    with es.local_fleet(2, "cpu", tmp_path) as fleet, ThreadPoolExecutor(1) as pool:
        args = ["--device=cpu", "--keyed", f"--addresses={fleet.addresses}"]
        args += [f"--checkpoint_dir={tmp_path}", "--checkpoint_every=5"]
        job = pool.submit(launch, EXAMPLES / "dlrm.py", *args, ranks=2, restarts=1)
        while not (tmp_path / "Dlrm.pt").exists():
            assert not wait([job], 0.01).done, job.result()
        victim = fleet.processes[1]
        victim.kill()
        victim.wait()
        command = [*victim.args, f"--listen={fleet.addresses.split(',')[1]}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as replacement:
            try:
                output = job.result()
            finally:
                replacement.terminate()
    assert "resuming after step" in output
    assert numbers(output)[0] > 0.7


def test_two_nodes_go_on_after_one_of_their_trainers_is_killed(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    script = tmp_path / "noted.py"
    script.write_text(
        f"import os, pathlib, runpy, sys; sys.path.insert(0, {str(EXAMPLES)!r})\n"
        f"pathlib.Path({str(tmp_path)!r}, os.environ['RANK']).write_text(str(os.getpid()))\n"
        "runpy.run_module('dlrm', run_name='__main__')\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with es.local_fleet(1, "cpu", tmp_path) as fleet, ThreadPoolExecutor(2) as pool:
        args = ["--device=cpu", f"--addresses={fleet.addresses}"]
        args += [f"--checkpoint_dir={tmp_path}", "--checkpoint_every=5"]
        nodes = [
            pool.submit(launch, script, *args, ranks=1, restarts=2, node=(2, port, is_host))
            for is_host in (True, False)
        ]
        while not (tmp_path / "Dlrm.pt").exists():
            assert not wait(nodes, 0.01).done, [node.result() for node in nodes]
        os.kill(int((tmp_path / "1").read_text()), signal.SIGKILL)
        output = "".join(node.result() for node in nodes)
    assert "resuming after step" in output
    assert numbers(output)[0] > 0.7


def test_dlrm_resumes_from_two_shards_and_a_flag_for_each_table(example, monkeypatch, tmp_path):
    """That is what version 0.1.0 of the example saved."""
    monkeypatch.delenv("EMBEDSHARD_ADDRESSES", raising=False)
    monkeypatch.setattr(es.torch, "PackedCollection", es.torch.EmbeddingBagCollection)
    model = example("dlrm").Dlrm(example("dlrm").ROWS)
    with es.local_fleet(2, "cpu", tmp_path) as fleet:
        sparse = es.torch.offload(model, fleet, es.RowwiseAdagrad(lr=0.02), "Dlrm/")
        dense = torch.optim.Adam(model.parameters(), lr=0.003)
        sum(parameter.sum() for parameter in model.parameters()).backward()
        dense.step()
        parts = {"model": model, "dense": dense, "sparse": sparse}
        state = {name: part.state_dict() for name, part in parts.items()}
        example("resume").Saver(tmp_path, "Dlrm").save(sparse, 1, state)
    output = launch(EXAMPLES / "dlrm.py", "--device=cpu", f"--checkpoint-dir={tmp_path}")
    assert "resuming after step 1" in output
    assert numbers(output)[0] > 0.7


def test_two_towers_learn_generated_ratings(fleet):
    output = launch(EXAMPLES / "two_tower.py", "--device=cpu", f"--addresses={fleet.addresses}")
    error, baseline = numbers(output)
    assert error < 0.8 * baseline


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.mark.parametrize(
    "content",
    [
        b"7\t30\t4\t88\n8\t30\t2.5\t99\n",
        b"7::30::4::88\n8::30::2.5::99",
        b'\xef\xbb\xbfRating,movieId,userId\r\n4,30,7\r\n\r\n"2.5",30,8\r\n',
        gzip.compress(b"user_id:token;item_id:token;rating:float\n7;30;4\n8;30;2.5\n", mtime=0),
    ],
    ids=["u.data", "ratings.dat", "spreadsheet", "gzip"],
)
def test_ratings_are_read_in_each_format(example, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    columns = example("two_tower").read(tmp_path / "file")
    assert sorted(torch.stack(columns, dim=1).tolist()) == [[0, 0, 4], [1, 0, 2.5]]


def test_clicks_are_read_and_a_bad_line_is_named(example, tmp_path):
    line = "\t".join(["1", "3", "-1", *[""] * 11, "68fd1e64", *[""] * 25]) + "\n"
    (tmp_path / "file").write_text(line)
    counts, ids, labels = example("dlrm").read(tmp_path / "file")
    assert counts.expm1().round().tolist() == [[3] + [0] * 12]
    assert (ids > 0).tolist() == [[True] + [False] * 25] and labels.tolist() == [1]
    _, keys, _ = example("dlrm").read(tmp_path / "file", keyed=True)
    assert keys.tolist() == [[0x68FD1E64] + [-1] * 25]
    for bad in (line[2:], "2" + line[1:], line.replace("-1", "x")):
        (tmp_path / "file").write_text(line + bad)
        with pytest.raises(ValueError, match="line 2"):
            example("dlrm").read(tmp_path / "file")


def test_the_guide_runs_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    try:
        for sample in samples("docs/pytorch.md"):
            exec(sample, names)
        assert names["norm"] > 0
        assert names["items"].read([4, 5])["accumulator"].any(axis=1).tolist() == [True, False]
    finally:
        if "fleet" in names:
            names["fleet"].close()


def test_the_page_on_fast_steps_runs_as_printed():
    names = {}
    for sample in samples("docs/steps.md"):
        exec(sample, names)
    with names["fleet"] as fleet:
        assert names["out"].values().shape == (2, 24)
        assert names["tags"].read([7, 4])["accumulator"].astype(bool).tolist() == [True, False]
        assert lookups(fleet) == 2


def test_the_tutorial_runs_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    try:
        for sample in samples("docs/tutorial.md"):
            exec(sample, names)
    finally:
        if "fleet" in names:
            names["fleet"].close()
    assert names["losses"] == sorted(names["losses"], reverse=True)
    assert names["trained"] == pytest.approx(0.8, abs=0.05)
    # Each weight is rounded by up to 1/510 of its row's range.
    assert names["served"] == pytest.approx(names["trained"], abs=0.01)


def test_the_readme_runs_as_printed():
    (sample,) = samples("README.md")
    names = {}
    exec(sample, names)
    with names["fleet"]:
        accumulator = names["model"][0].table.read(list(range(100_000)))["accumulator"]
    assert 0 < accumulator.astype(bool).sum() <= 64 * 5
