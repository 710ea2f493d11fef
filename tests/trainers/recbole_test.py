"""RecBole's own trainer fits and ranks all items, on local tables and on a fleet."""

import random
import sys

import embedshard as es
import embedshard.torch
import numpy as np
import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model, get_trainer, init_seed
from scipy.sparse import dok_matrix

RATE = 0.5
SEQUENTIAL = {"train_neg_sample_args": None, "MAX_ITEM_LIST_LENGTH": 5}


@pytest.fixture(autouse=True)
def clicks(fleet, tmp_path, monkeypatch):
    """Generated. RecBole 1.2 also needs some names that NumPy and SciPy no longer have."""
    monkeypatch.setattr(sys, "argv", ["recbole"])
    for old, new in (("float_", np.float64), ("complex_", np.complex128), ("unicode_", np.str_)):
        monkeypatch.setattr(np, old, new, raising=False)
    monkeypatch.setattr(dok_matrix, "_update", lambda self, d: self._dict.update(d), raising=False)
    draw = random.Random(0)
    lines = ["user_id:token\titem_id:token\ttimestamp:float"]
    for user in range(40):
        lines += [f"{user}\t{item}\t{time}" for time, item in enumerate(draw.sample(range(50), 12))]
    (tmp_path / "clicks").mkdir()
    (tmp_path / "clicks/clicks.inter").write_text("\n".join(lines))


def fit(name, options, fleet=None):
    """Returns the weights before and after, and the measures of the ranking."""
    settings = {
        "data_path": ".",
        "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
        "use_gpu": False,
        "epochs": 2,
        "learner": "sgd",
        "learning_rate": RATE,
        "train_batch_size": 64,
        "clip_grad_norm": {"max_norm": 0.1},
    }
    config = Config(name, "clicks", config_dict=settings | options)
    init_seed(0, True)
    train, _, test = data_preparation(config, create_dataset(config))
    model = get_model(name)(config, train.dataset)
    first = {key: value.clone() for key, value in model.state_dict().items()}
    sparse = fleet and es.torch.offload(model, fleet, es.SGD(RATE), weight="gather")
    trainer = get_trainer(config["MODEL_TYPE"], name)(config, model)
    if sparse:
        trainer.optimizer = es.torch.combine(trainer.optimizer, sparse)
    trainer.fit(train, verbose=False, saved=False)
    return first, es.torch.full_state_dict(model), trainer.evaluate(test, load_best_model=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BPR", {}),
        ("NeuMF", {}),
        ("LightGCN", {}),
        ("SASRec", SEQUENTIAL),
        ("GRU4Rec", SEQUENTIAL),
        ("NARM", SEQUENTIAL),
    ],
)
def test_a_model_ends_as_its_local_run_does(fleet, name, options):
    first, want, ranking = fit(name, options)
    _, got, our_ranking = fit(name, options, fleet)
    torch.testing.assert_close(got, want)
    assert our_ranking == pytest.approx(ranking)
    for table in fleet.tables():
        assert not torch.allclose(got[f"{table}.weight"], first[f"{table}.weight"])
