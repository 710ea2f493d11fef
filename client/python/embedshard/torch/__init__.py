"""PyTorch modules whose rows are on a fleet, and the optimizer that trains them."""

from embedshard.torch._attach import attach
from embedshard.torch._clip import clip_grad_norm_
from embedshard.torch._collection import EmbeddingBagCollection
from embedshard.torch._combine import CombinedOptimizer, combine
from embedshard.torch._jagged import Jagged, PackedOutput
from embedshard.torch._local import full_state_dict, onload
from embedshard.torch._lookup import Prefetched
from embedshard.torch._modules import Embedding, EmbeddingBag
from embedshard.torch._offload import offload
from embedshard.torch._optimizer import Optimizer
from embedshard.torch._packed import PackedCollection
from embedshard.torch._restore import restore

__all__ = [
    "CombinedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Jagged",
    "Optimizer",
    "PackedCollection",
    "PackedOutput",
    "Prefetched",
    "attach",
    "clip_grad_norm_",
    "combine",
    "full_state_dict",
    "offload",
    "onload",
    "restore",
]
