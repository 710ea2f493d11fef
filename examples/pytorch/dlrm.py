"""Trains a DLRM on Criteo-format clicks: a label, 13 integers and 26 categories to a line."""

import math
import re
import zlib
from array import array
from functools import partial
from pathlib import Path

import embedshard as es
import embedshard.torch
import torch
import torch.nn.functional as F
from records import read_columns
from torch import Tensor, nn
from tqdm import tqdm
from trainer import Data, load, parse_arguments, train

INTEGERS, CATEGORIES, ROWS, DIM = 13, 26, 20_000, 16
COLUMNS = [
    "label",
    *(f"i{n + 1}" for n in range(INTEGERS)),
    *(f"c{n + 1}" for n in range(CATEGORIES)),
]
MISSING = {"", "na", "n/a", "nan", "null", "none"}
KEYED = {"capacity": 10_000_000, "when_full": "evict_least_recent", "init": es.Uniform(-0.01, 0.01)}


class Dlrm(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        # Once the trainer has offloaded them, all 26 are one batch of ids and one output.
        self.tables = es.torch.PackedCollection(
            {name: nn.EmbeddingBag(rows, DIM, mode="sum") for name in COLUMNS[-CATEGORIES:]}
        )
        for weight in self.tables.parameters():
            nn.init.uniform_(weight, -0.01, 0.01)
        self.bottom = nn.Sequential(nn.Linear(INTEGERS, 64), nn.ReLU(), nn.Linear(64, DIM))
        pairs = (CATEGORIES + 1) * CATEGORIES // 2
        self.top = nn.Sequential(nn.Linear(DIM + pairs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        offsets = torch.arange(ids.numel() + 1, device=ids.device)  # One id in each bag.
        embedded = self.tables(es.torch.Jagged(COLUMNS[-CATEGORIES:], ids.T.flatten(), offsets))
        dense = self.bottom(counts)
        vectors = torch.cat([dense, embedded.values()], dim=1).view(-1, CATEGORIES + 1, DIM)
        first, second = torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, 1, device=ids.device)
        dots = (vectors @ vectors.mT)[:, first, second]
        logits: Tensor = self.top(torch.cat([dense, dots], dim=1))
        return logits.squeeze(1)


def log_count(field: str) -> float:
    value = 0.0 if field.lower() in MISSING else float(field)
    if not value.is_integer():
        raise ValueError(f"got '{field}', want an integer")
    return math.log1p(max(value, 0))


def row_of(field: str) -> int:
    if field.lower() in MISSING:
        return 0
    return 1 + zlib.crc32(field.encode(errors="surrogateescape")) % (ROWS - 1)


def key_of(field: str) -> int:
    if field.lower() in MISSING:
        return -1
    if not re.fullmatch("[0-9a-fA-F]{1,16}", field):
        raise ValueError(f"got '{field}', want up to 16 hexadecimal digits")
    return int.from_bytes(bytes.fromhex(field.zfill(16)), signed=True)


def read(path: Path, keyed: bool = False) -> Data:
    counts, ids, labels = array("f"), array("q" if keyed else "i"), array("f")
    lines = read_columns(path, [(name,) for name in COLUMNS])
    for place, fields in tqdm(lines, "reading", unit=" lines", delay=2):
        try:
            if fields[0] not in ("0", "1", "0.0", "1.0"):
                raise ValueError(f"the label is '{fields[0]}', want 0 or 1")
            labels.append(float(fields[0]))
            counts.extend(map(log_count, fields[1 : 1 + INTEGERS]))
            ids.extend(map(key_of if keyed else row_of, fields[1 + INTEGERS :]))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if not labels:
        raise ValueError(f"{path} has no clicks")
    return (
        torch.frombuffer(counts, dtype=torch.float32).view(-1, INTEGERS),
        torch.frombuffer(ids, dtype=torch.int64 if keyed else torch.int32).view(-1, CATEGORIES),
        torch.frombuffer(labels, dtype=torch.float32),
    )


def generate(size: int = 30_000) -> Data:
    """Clicks that depend on the categories alone, so that only the tables can learn them."""
    ids = (200 * torch.rand(size, CATEGORIES) ** 3).long()
    effects = 0.5 * torch.randn(200, CATEGORIES)
    return torch.rand(size, INTEGERS), ids, effects.gather(0, ids).sum(1).sigmoid().bernoulli()


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a click outscores a non-click, with ties counted as half."""
    others, clicks = scores[labels == 0].sort().values, scores[labels == 1]
    below = torch.searchsorted(others, clicks) + torch.searchsorted(others, clicks, right=True)
    return float(below.double().mean() / (2 * len(others)))


def main() -> None:
    arguments = parse_arguments(
        __doc__, epochs=1, keyed="use each category's hexadecimal value as its id, with no hashing"
    )
    data = load(arguments.file, partial(read, keyed=arguments.keyed), generate)
    # A keyed table starts with no rows.
    model, options = (Dlrm(0), KEYED) if arguments.keyed else (Dlrm(ROWS), None)
    if result := train(model, data, F.binary_cross_entropy_with_logits, arguments, options):
        print(f"AUC {auc(*result):.4f}, log loss {F.binary_cross_entropy_with_logits(*result):.4f}")


if __name__ == "__main__":
    main()
