"""Two whole models, whose training steps are timed with their embeddings from any source."""

import itertools
import time

import feeds
import torch
from problem import SETS, jagged, scaled
from torch import nn
from workloads import WORKLOADS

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


def _dlrm_ms(workload, outputs, sparse, device, steps):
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


def _mortgage_rate(workload, outputs, sparse, device, steps, parameters=()):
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


class DlrmTrial:
    """Gives the milliseconds of a step with a feed. Each step has ids of its own."""

    def __init__(self, args):
        self.workload = scaled(WORKLOADS["dlrm-v2"], args.scale, args.scale)
        self._run = args.device, args.model_steps
        steps = range(WARM + args.model_steps + 1)  # A prefetch needs one more.
        self._batches = [jagged(self.workload, step, args.device) for step in steps]

    def __call__(self, feed, tables, **options):
        fed = feed(self.workload, tables, self._batches, **options)
        return _dlrm_ms(self.workload, *fed, *self._run)

    def dense(self):
        return _dlrm_ms(self.workload, *feeds.in_memory(self.workload, self._run[0]), *self._run)


class MortgageTrial:
    """Gives the millions of examples a second with a feed."""

    def __init__(self, args):
        self.workload = scaled(WORKLOADS["mortgage"], args.scale, args.scale)
        self._device, self._steps = args.device, args.model_steps
        sets = [jagged(self.workload, step, args.device) for step in range(SETS)]
        self._batches = list(itertools.islice(itertools.cycle(sets), WARM + self._steps + 1))

    def _rate(self, fed, parameters=()):
        return _mortgage_rate(self.workload, *fed, self._device, self._steps, parameters)

    def __call__(self, feed, tables, **options):
        return self._rate(feed(self.workload, tables, self._batches, **options))

    def dense(self):
        return self._rate(feeds.in_memory(self.workload, self._device))

    def pytorch(self):
        """With PyTorch's own `EmbeddingBag`."""
        (shape,) = self.workload.tables
        bag = nn.EmbeddingBag(
            shape.rows, shape.dim, mode=self.workload.pooling, device=self._device
        )
        outputs = ([bag(batch.values().view(-1, shape.bag))] for batch in self._batches)
        return self._rate((outputs, None), bag.parameters())
