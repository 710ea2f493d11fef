"""Trains one model under a trainer on local tables and on a fleet, and compares the weights.

Usage, alone or under torchrun: loops.py lightning|transformers ADDRESSES
"""

import os
import sys
import warnings

import embedshard as es
import embedshard.lightning
import embedshard.torch
import embedshard.transformers
import lightning
import torch
import transformers
from torch import nn

FLEET = es.connect(sys.argv[2], cpu_threads=1)
RANKS = int(os.environ.get("WORLD_SIZE", "1"))
RATE, CLIP = 0.5, 1.0  # The gradients' norms are above that at some steps, and below it at others.

torch.manual_seed(0)
EXAMPLES = [{"ids": torch.randint(20, (3,)), "labels": torch.randn(1)} for _ in range(16 * RANKS)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.words, self.head = nn.Embedding(20, 4, padding_idx=0), nn.Linear(4, 1)

    def forward(self, ids, labels):
        return {"loss": nn.functional.mse_loss(self.head(self.words(ids).mean(1)), labels)}


def optimizer_of(model, sparse):
    """Plain SGD shows a gradient that is wrong by a factor. Momentum gives the rest a state."""
    head = {"params": list(model.head.parameters()), "momentum": 0.5}
    dense = torch.optim.SGD([head, {"params": list(model.words.parameters())}], RATE)
    return dense if sparse is None else es.torch.combine(dense, sparse)


def expect_same(remote, local):
    torch.testing.assert_close(es.torch.full_state_dict(remote), local.state_dict())
    assert not torch.allclose(local.words.weight, Net().words.weight, atol=0.01)


class Lit(lightning.LightningModule):
    def __init__(self, remote):
        super().__init__()
        self.net, self.remote, self.sparse = Net(), remote, None

    def setup(self, stage):
        if self.remote and self.sparse is None:
            self.sparse = es.torch.offload(self, FLEET, es.SGD(RATE), if_exists="attach")

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        optimizer = optimizer_of(self.net, self.sparse)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def under_lightning():
    def fit(model, resume=False):
        folder = f"remote={model.remote}"
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=RANKS,
            max_epochs=3,
            gradient_clip_val=CLIP,
            accumulate_grad_batches=2,
            logger=False,
            enable_progress_bar=False,
            callbacks=[saver, *[embedshard.lightning.Callback(FLEET)] * model.remote],
        )
        batches = torch.utils.data.DataLoader(EXAMPLES, batch_size=2)
        trainer.fit(model, batches, ckpt_path=f"{folder}/epoch=0.ckpt" if resume else None)
        return model

    local, remote = fit(Lit(False)), fit(Lit(True))
    expect_same(remote.net, local.net)
    local = fit(Lit(False), resume=True)
    expect_same(fit(remote, resume=True).net, local.net)  # With the optimizer that it has.
    expect_same(fit(Lit(True), resume=True).net, local.net)


def under_transformers():
    def train(remote, resume=False, best=False):
        folder = f"remote={remote},best={best}"
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_steps=5,
            eval_strategy="steps" if best else "no",
            eval_steps=5,
            load_best_model_at_end=best,
            greater_is_better=True if best else None,  # So that the best is an early one.
            disable_tqdm=True,
        )
        assert arguments.max_grad_norm == CLIP
        model, sparse = Net(), None
        if remote:
            exists = "attach" if resume else "replace"
            sparse = es.torch.offload(model, FLEET, es.SGD(RATE), if_exists=exists)
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=EXAMPLES,
            eval_dataset=EXAMPLES,
            optimizers=(optimizer_of(model, sparse), None),
            callbacks=[embedshard.transformers.Callback(FLEET)] * remote,
        )
        trainer.train(f"{folder}/checkpoint-5" if resume else None)
        if resume:  # And again, with a trainer that has run.
            trainer.train(f"{folder}/checkpoint-5")
        assert not best or not trainer.state.best_model_checkpoint.endswith("-12")
        return model

    for options in ({}, {"resume": True}, {"best": True}):
        expect_same(train(True, **options), train(False, **options))


if __name__ == "__main__":
    warnings.simplefilter("error", es.EmbedshardWarning)
    globals()[f"under_{sys.argv[1]}"]()
