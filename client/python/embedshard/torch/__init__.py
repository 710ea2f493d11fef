"""PyTorch modules whose rows are on a fleet, and the optimizer that trains them."""

from embedshard.torch._clip import clip_grad_norm_
from embedshard.torch._collection import EmbeddingBagCollection
from embedshard.torch._jagged import Jagged, PackedOutput
from embedshard.torch._lookup import Prefetched
from embedshard.torch._modules import Embedding, EmbeddingBag
from embedshard.torch._offload import offload
from embedshard.torch._optimizer import Optimizer
from embedshard.torch._packed import PackedCollection
from embedshard.torch._restore import restore

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Jagged",
    "Optimizer",
    "PackedCollection",
    "PackedOutput",
    "Prefetched",
    "clip_grad_norm_",
    "offload",
    "restore",
]
