"""Lightning and Hugging Face's trainer clip, accumulate, schedule and resume as on local tables."""

import subprocess
import sys
from pathlib import Path

import pytest
from launch import launch
from manual import samples


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_the_weights_are_those_of_the_local_run(fleet, trainer, ranks):
    launch(Path(__file__).with_name("loops.py"), trainer, fleet.addresses, ranks=ranks)
    assert len(fleet.checkpoints()) >= 3


def test_the_recipes_run_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in samples("docs/trainers.md"):
        exec(sample, names)
    with names["fleet"] as fleet:
        assert {name: table.steps for name, table in fleet.status().items()} == {
            "plain/0": [1],
            "net.0": [16],
            "regressor/net.0": [16],
            "embedding_bags.ads": [1],
            "ranker/embedding": [1],
        }
        assert len(fleet.checkpoints()) == 4


def test_no_trainer_is_imported_until_its_callback_is():
    names = "{'lightning', 'transformers', 'torchrec'}"
    program = f"import sys, embedshard.torch; assert not {names} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
