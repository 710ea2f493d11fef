"""Two whole models, whose training steps are timed with their embeddings from any source."""

import itertools
import time

import torch
from torch import nn

WARM = 8  # Steps before those that are timed.


def _mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())))


class _Dlrm(nn.Module):
    """MLPerf's DLRM-DCNv2: the bottom network, three low-rank cross layers and the top network."""

    def __init__(self, tables):
        super().__init__()
        width = 128 * (tables + 1)
        self.bottom = _mlp(13, 512, 256, 128)
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 512, bias=False), nn.Linear(512, width))
            for _ in range(3)
        )
        self.top = nn.Sequential(_mlp(width, 1024, 1024, 512, 256), nn.Linear(256, 1))

    def forward(self, numbers, pooled):
        first = state = torch.cat([self.bottom(numbers), *pooled], dim=1)
        for layer in self.cross:
            state = torch.addcmul(state, first, layer(state))
        return self.top(state)


def _train(next_loss, optimizers, steps):
    """Returns the mean step in milliseconds, over a run that ends with one wait for the device."""
    for count in (WARM, steps):
        start = time.perf_counter()
        for _ in range(count):
            loss = next_loss()
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for sparse in optimizers[1:]:
            sparse.wait()
        assert loss.isfinite().item()
    return 1e3 * (time.perf_counter() - start) / steps


def dlrm_ms(workload, outputs, sparse, device, steps):
    """`outputs` yields each step's list of pooled embeddings, and resumes after its update."""
    model = _Dlrm(len(workload.tables)).to(device)
    numbers = torch.randn(workload.batch, 13, device=device)
    labels = torch.rand(workload.batch, 1, device=device).round()

    def next_loss():
        pooled = next(outputs)
        with torch.autocast(numbers.device.type, torch.bfloat16):
            return nn.functional.binary_cross_entropy_with_logits(model(numbers, pooled), labels)

    dense = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    return _train(next_loss, [dense, *([sparse] if sparse else [])], steps)


def mortgage_rate(workload, outputs, sparse, device, steps, parameters=()):
    """Returns millions of examples a second: ReLU, four layers of 600 and one output, in TF32."""
    hidden = _mlp(workload.tables[0].dim, 600, 600, 600, 600)
    head = nn.Sequential(nn.ReLU(), hidden, nn.Linear(600, 1)).to(device)
    dense = torch.optim.Adam([*head.parameters(), *parameters], fused=True)
    labels = torch.rand(workload.batch, 1, device=device)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    milliseconds = _train(
        lambda: nn.functional.mse_loss(head(next(outputs)[0]), labels),
        [dense, *([sparse] if sparse else [])],
        steps,
    )
    torch.set_float32_matmul_precision(before)
    return workload.batch / milliseconds / 1e3
