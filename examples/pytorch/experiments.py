"""Trains two experiments on one fleet, and serves each from int8 exports of what has changed."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import embedshard as es
import embedshard.torch
import torch
import torch.nn.functional as F
from dlrm import CATEGORIES, INTEGERS, auc, generate, read
from serving import ServedTable
from torch import Tensor, nn
from trainer import load

DIM, BATCH, STEPS_BETWEEN_EXPORTS = 16, 256, 20
FIRST_CAPACITY = 2000  # Far too small, so that the table has to be enlarged.
OPTIMIZERS: dict[str, es.Optimizer] = {
    "adagrad": es.RowwiseAdagrad(0.02),
    "ftrl": es.Ftrl(0.05, beta=0.001, l1=1e-5),
}


class Head(nn.Module):
    """Scores a click from its integers and the rows of its categories."""

    def __init__(self) -> None:
        super().__init__()
        width = INTEGERS + CATEGORIES * DIM
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, counts: Tensor, rows: Tensor) -> Tensor:
        logits: Tensor = self.layers(torch.cat([counts, rows.flatten(1)], dim=1))
        return logits.squeeze(1)


class Experiment:
    """One namespace's trainer, and the model that serves what it has learned."""

    def __init__(self, name: str, addresses: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.fleet = es.connect(addresses, namespace=name)
        self.table = self.fleet.table(
            "categories",
            capacity=FIRST_CAPACITY,
            dim=DIM,
            optimizer=OPTIMIZERS[name],
            unknown_as_zeros=True,
        )
        self.trained = es.torch.Embedding(self.table)
        self.head = Head()
        self.sparse = es.torch.Optimizer(self.trained)
        self.dense = torch.optim.Adam(self.head.parameters(), 0.003)
        self.served = ServedTable(DIM)
        self.published: str | None = None

    def step(self, counts: Tensor, ids: Tensor, labels: Tensor) -> None:
        while True:
            self.dense.zero_grad()
            logits = self.head(counts, self.trained(ids))
            loss = F.binary_cross_entropy_with_logits(logits, labels)
            loss.backward()  # type: ignore[no-untyped-call]
            try:
                self.sparse.step()
                break
            except es.Error as error:  # A full table refuses the whole step, and changes nothing.
                if error.code != "RESOURCE_EXHAUSTED":
                    raise
                self.table.alter(capacity=2 * self.table.rows)
        self.dense.step()

    def publish(self, step: int) -> None:
        name, path = f"step-{step}", self.folder / f"{self.name}.safetensors"
        self.fleet.save(name, incremental=True, keep=2)
        saved = es.open_checkpoint(self.folder, name, namespace=self.name)
        exported = saved.export("categories", path, dtype="int8", since=self.published)
        self.served.load(path)
        self.published = name
        print(f"{self.name}: step {step} sends {exported.rows} of {len(self.served.ids)} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="Criteo-format clicks; else generated")
    parser.add_argument("--device", default="auto", help="of the shards: cpu or cuda:N")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    counts, ids, labels = load(arguments.file, partial(read, keyed=True), generate)
    ids = ids * CATEGORIES + torch.arange(CATEGORIES)  # All columns share one table.
    split = len(labels) * 4 // 5
    batches = torch.split(torch.arange(split), BATCH)

    with (
        tempfile.TemporaryDirectory() as folder,
        es.local_fleet(2, arguments.device, folder) as fleet,
    ):
        experiments = [Experiment(name, fleet.addresses, Path(folder)) for name in OPTIMIZERS]
        for step, batch in enumerate(batches, 1):
            for experiment in experiments:
                experiment.step(counts[batch], ids[batch], labels[batch])
                if step % STEPS_BETWEEN_EXPORTS == 0 or step == len(batches):
                    experiment.publish(step)
        for own in experiments:
            with torch.no_grad():
                trained, served = (
                    auc(own.head(counts[split:], rows(ids[split:])), labels[split:])
                    for rows in (own.trained, own.served)
                )
            print(f"{own.name}: capacity {own.table.rows}, AUC {trained:.4f}, served {served:.4f}")


if __name__ == "__main__":
    main()
