"""One run's saves never replace the rows that another run's checkpoints name."""

import json
from pathlib import Path

import embedshard as es
import embedshard.lightning
import embedshard.torch
import embedshard.transformers
import lightning
import pytest
import torch
import transformers
from torch import nn

EXAMPLES = [{"ids": torch.tensor([0]), "labels": torch.zeros(1)}] * 4


class Counter(lightning.LightningModule):
    """Each step adds the rate to its one value, and so lowers the loss."""

    def __init__(self, fleet, rate):
        super().__init__()
        self.rows, self.head = nn.Embedding(1, 1, _weight=torch.zeros(1, 1)), nn.Linear(1, 1)
        self.sparse = es.torch.offload(self, fleet, es.SGD(1), if_exists="attach")
        self.rate = rate

    def forward(self, ids, labels):
        return {"loss": -self.rate * self.rows(ids).sum()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return es.torch.combine(torch.optim.SGD(self.parameters()), self.sparse)


def value(fleet):
    return fleet.table("rows").lookup([0]).item()


def train(fleet, folder, rate=1, resume=None, keep=0, **options):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        save_steps=1,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        disable_tqdm=True,
        **{"max_steps": 3} | options,
    )
    model = Counter(fleet, rate)
    transformers.Trainer(
        model,
        arguments,
        train_dataset=EXAMPLES,
        eval_dataset=EXAMPLES,
        optimizers=(model.configure_optimizers(), None),
        callbacks=[embedshard.transformers.Callback(fleet, keep=keep)],
    ).train(resume)
    return value(fleet)


@pytest.mark.parametrize("only_series", [False, True])
def test_resuming_into_another_folder_leaves_the_first_runs_rows(fleet, only_series):
    assert train(fleet, "first") == 3
    if only_series:  # A state need not name its folder.
        path = Path("first/checkpoint-1/trainer_state.json")
        state = json.loads(path.read_text())
        callbacks = state["stateful_callbacks"]
        callbacks["embedshard"] = {"series": callbacks["embedshard"]["series"]}
        path.write_text(json.dumps(state))
    assert train(fleet, "second", 10, "first/checkpoint-1") == 21
    assert train(fleet, "third", 100, "first/checkpoint-2") == 102
    assert train(fleet, "fourth", 100, "second/checkpoint-2") == 111


def test_resuming_in_place_keeps_one_series(fleet):
    train(fleet, "run", keep=2)
    assert train(fleet, "run", resume=True, keep=2, max_steps=5) == 5
    assert len(fleet.checkpoints()) == 2


def test_the_best_model_may_be_from_the_run_that_was_resumed(fleet):
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    best["greater_is_better"] = True  # So that the best is the first.
    assert train(fleet, "first", **best) == 1
    assert train(fleet, "second", 10, "first/checkpoint-2", **best) == 1


def test_one_lightning_callback_serves_two_fits(fleet):
    callback = embedshard.lightning.Callback(fleet)

    def fit(folder, rate, resume=None, steps=2):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "last")
        lightning.Trainer(
            accelerator="cpu",
            max_steps=steps,
            logger=False,
            enable_progress_bar=False,
            callbacks=[saver, callback],
        ).fit(Counter(fleet, rate), torch.utils.data.DataLoader(EXAMPLES[:2]), ckpt_path=resume)
        return value(fleet)

    assert fit("first", 1) == 2
    assert fit("second", 10) == 22
    assert fit("third", 100, "first/last.ckpt", steps=4) == 202
