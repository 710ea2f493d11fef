"""The trainers of one job."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from embedshard import Error, InvalidArgumentError
from embedshard._errors import make_error

T = TypeVar("T")


class Ranks:
    """A process group: the default one if none is given, or this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidArgumentError("this process is not in the process group that it was given")

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Returns every rank's result. If `work` fails on one, it raises on all."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            code = error.code if isinstance(error, Error) else "ABORTED"
            dist.all_gather_object(outcomes, (None, code, str(error)), self.group)
            raise
        dist.all_gather_object(outcomes, (result, None, ""), self.group)
        for rank, (_, code, message) in enumerate(outcomes):
            if code is not None:
                raise make_error(code, f"rank {rank}: {message}")
        return [result for result, *_ in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Does `work` on rank 0 alone. Every rank gets its result, or its failure."""
        return cast(T, self.gather(work if self.rank == 0 else lambda: None)[0])
