"""Trains a two-tower model on MovieLens ratings: a user, an item and a rating to a line."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from records import read_columns
from torch import Tensor, nn
from tqdm import tqdm
from trainer import Data, load, parse_arguments, train

DIM = 32
COLUMNS: list[tuple[str, ...]] = [
    ("userid", "user"),
    ("movieid", "movie", "itemid", "item"),
    ("rating",),
]


class Tower(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(rows, DIM)
        nn.init.uniform_(self.embedding.weight, -0.01, 0.01)
        self.layer = nn.Linear(DIM, DIM, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        return rows + 0.1 * torch.tanh(self.layer(rows))


class TwoTower(nn.Module):
    """Plain PyTorch: the trainer offloads it. Each tower's column 0 is a bias."""

    def __init__(self, users: int, items: int, mean_rating: float) -> None:
        super().__init__()
        self.users, self.items, self.mean_rating = Tower(users), Tower(items), mean_rating

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        # Neither output is read before both modules are called, so they share a round trip.
        u, v = self.users.embedding(users), self.items.embedding(items)
        u, v = self.users(u), self.items(v)
        ratings: Tensor = self.mean_rating + u[:, 0] + v[:, 0] + (u[:, 1:] * v[:, 1:]).sum(dim=1)
        return ratings


def read(path: Path) -> Data:
    user_rows: dict[int, int] = {}
    item_rows: dict[int, int] = {}
    users, items, ratings = [], [], []
    lines = read_columns(path, COLUMNS, extra=1)
    for place, (user, item, text) in tqdm(lines, "reading", unit=" lines", delay=2):
        try:
            rating = float(text)
        except ValueError:
            rating = math.nan
        if not (user.isdecimal() and item.isdecimal()) or not 0 <= rating <= 10:
            raise ValueError(
                f"{place}: got {[user, item, text]}, want two whole ids and a rating of 0 to 10"
            )
        users.append(user_rows.setdefault(int(user), len(user_rows)))
        items.append(item_rows.setdefault(int(item), len(item_rows)))
        ratings.append(rating)
    order = torch.randperm(len(ratings))  # Most releases are sorted by user.
    return torch.tensor(users)[order], torch.tensor(items)[order], torch.tensor(ratings)[order]


def generate(size: int = 30_000) -> Data:
    users, items = torch.randint(200, (2, size))
    u, v = 0.6 * torch.randn(2, 200, 3)
    tastes = u[users, 0] + v[items, 0] + (u[users, 1:] * v[items, 1:]).sum(dim=1)
    return users, items, (3 + tastes).round().clamp(1, 5)


def main() -> None:
    arguments = parse_arguments(__doc__, epochs=3)
    users, items, ratings = data = load(arguments.file, read, generate)
    mean = float(ratings[: len(ratings) * 4 // 5].mean())
    model = TwoTower(int(users.max()) + 1, int(items.max()) + 1, mean)
    if result := train(model, data, F.mse_loss, arguments):
        baseline = (result[1] - mean).square().mean().sqrt()
        print(f"RMSE {F.mse_loss(*result).sqrt():.4f}, against {baseline:.4f} for the mean rating")


if __name__ == "__main__":
    main()
