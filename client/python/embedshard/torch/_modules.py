"""`Embedding` and `EmbeddingBag`, called as their namesakes in `torch.nn` are."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from embedshard import Error, Feature, InvalidArgumentError, Pooling, Table, _core
from embedshard.torch._flags import new_flag
from embedshard.torch._joint_lookup import Request
from embedshard.torch._lookup import Call, Prefetched, lookup, needs_gradient, prefetch
from embedshard.torch._pending import Pending

_UPLOAD_VALUES = 1 << 24  # Bounds the host memory that an upload from a GPU takes.
_INDEX_TYPES = (torch.int64, torch.int32, torch.uint64)


class NoWeightError(Error, AttributeError):
    """A use of `.weight`. As an AttributeError, it lets `hasattr` say no."""


def upload(table: Table, weight: Tensor) -> None:
    """Replaces the weights of the ids from 0 on."""
    step = max(1, _UPLOAD_VALUES // table.dim)
    for start in range(0, len(weight), step):
        rows = weight.detach()[start : start + step]
        table.write(torch.arange(start, start + len(rows), device="cpu"), weights=rows)


@functools.lru_cache(maxsize=256)
def _even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(bags + 1, device=device) * length


class FlagModule(nn.Module):
    """A module whose rows are on a fleet.

    Its one parameter, `flag`, stands for them: freezing it freezes the rows, clearing its gradient
    drops theirs, and its type is that of the outputs. It is not in the `state_dict`.
    """

    flag: nn.Parameter
    _pending: Pending

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "flag":
            self._pending.set_flag(value)
            for watcher in self._pending.watchers:
                watcher._member_changed(value)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._pending.set_flag(self.flag)  # Some conversions make a new parameter.
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + "flag", None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if "flag" in self._parameters:  # The dictionary is load_state_dict's own copy.
            state_dict[prefix + "flag"] = self.flag
        super()._load_from_state_dict(state_dict, prefix, *rest)


class TableModule(FlagModule):
    """One whose rows are in `table`."""

    def __init__(self, table: Table, scale_grad_by_freq: bool) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise InvalidArgumentError(
                f"{type(self).__name__}: got {type(table).__name__}, want a table from fleet.table"
            )
        self.scale_grad_by_freq = scale_grad_by_freq
        flag = new_flag(torch.float32, torch.get_default_device())
        self._attach(Pending([table], flag), table.name)

    def _attach(self, pending: Pending, path: str) -> None:
        self._pending = pending
        self._path = path
        self.flag = pending.flag
        self._packings: dict[tuple[Pooling | None, bool], _core.Packing] = {}
        self.table = pending.tables[0]
        self.num_embeddings = self.table.rows
        self.embedding_dim = self.table.dim
        self.padding_idx = self.table.definition.padding_id

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise self._no_weight()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise self._no_weight()
        super().__setattr__(name, value)

    def _no_weight(self) -> NoWeightError:
        return NoWeightError(
            f"{type(self).__name__} '{self._path}' has no weight: its rows are in the fleet's "
            f"table '{self.table.name}'; use .table.read(ids) and .table.write(ids, weights=...)"
        )

    def extra_repr(self) -> str:
        return repr(self.table)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        weight = state_dict.pop(prefix + "weight", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if weight is None:
            return
        shape, errors = (self.table.rows, self.table.dim), rest[-1]
        if self.table.keyed and isinstance(weight, Tensor) and weight.dim() == 2:
            shape = (min(len(weight), self.table.rows), self.table.dim)
        if not isinstance(weight, Tensor) or weight.is_meta or weight.shape != shape:
            got = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
            errors.append(f"{prefix}weight is {got}, want a tensor with data, of shape {shape}")
        else:
            upload(self.table, weight)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, *args: Any, exact: bool = False, **kwargs: Any) -> Prefetched:
        """Begins a call with these arguments. To finish it, call the module with the result.

        Its rows have the steps that were taken before this call, and no later one. With `exact`,
        they have every step that is taken before it is finished.
        """
        return Prefetched(self, prefetch(self._call(self._request(*args, **kwargs)), bool(exact)))

    def _pooling(self) -> Pooling | None:
        return None

    def _call(self, request: Request) -> Call:
        pending, feature, shape = request
        settings = self._pooling(), bool(self.scale_grad_by_freq)
        if (packing := self._packings.get(settings)) is None:
            packing = _core.make_packing([(self.table, 0, *settings, False)], 1)
            self._packings[settings] = packing
        ids, weights, by_rows = feature.ids, feature.per_sample_weights, bool(feature.by_rows)
        batch = pending.fleet._client.pack(packing, ids, feature.offsets, weights, by_rows)
        return Call(pending, batch, shape, ids.device, weights if by_rows else None)

    def _request(self, *args: Any, **kwargs: Any) -> Request:
        """Takes the arguments of `forward`."""
        raise NotImplementedError

    def _refuse(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"table '{self.table.name}': {problem}")

    def _check_indices(self, tensor: object, what: str) -> None:
        if not isinstance(tensor, Tensor) or tensor.dtype not in _INDEX_TYPES:
            got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise self._refuse(f"got {got} for {what}, want an int32, int64 or uint64 tensor")


class Embedding(TableModule):
    """As `nn.Embedding`. The table's `padding_id` is its `padding_idx`."""

    def __init__(self, table: Table, scale_grad_by_freq: bool = False) -> None:
        super().__init__(table, scale_grad_by_freq)

    # A graph break: Inductor may overwrite a gradient that an operator of its graph keeps.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor | Prefetched) -> Tensor:
        """Returns a row for each id. The ids have any shape."""
        if isinstance(input, Prefetched):
            return input._finish(self)  # type: ignore[no-any-return]
        return lookup(self._call(self._request(input)))

    def _request(self, input: Tensor) -> Request:
        self._check_indices(input, "ids")
        ids = input if input.dim() == 1 else input.reshape(-1)
        feature = Feature(self.table, ids, scale_grad_by_freq=self.scale_grad_by_freq)
        return Request(self._pending, feature, (*input.shape, self.embedding_dim))


class EmbeddingBag(TableModule):
    """As `nn.EmbeddingBag`. The table's `padding_id` is its `padding_idx`."""

    def __init__(
        self,
        table: Table,
        mode: Pooling = "mean",
        include_last_offset: bool = False,
        scale_grad_by_freq: bool = False,
    ) -> None:
        super().__init__(table, scale_grad_by_freq)
        if mode not in ("sum", "mean", "max"):
            raise self._refuse(f"got mode {mode!r}, want 'sum', 'mean' or 'max'")
        if mode == "max" and scale_grad_by_freq:
            raise self._refuse("mode 'max' does not take scale_grad_by_freq")
        self.mode = mode
        self.include_last_offset = include_last_offset

    def extra_repr(self) -> str:
        return f"{self.table!r}, mode={self.mode!r}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        input: Tensor | Prefetched,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Returns a pooled row for each bag: each row of 2-D ids, or each range of 1-D ids."""
        if isinstance(input, Prefetched):
            if offsets is not None or per_sample_weights is not None:
                raise self._refuse("a prefetched lookup has its offsets and weights already")
            return input._finish(self)  # type: ignore[no-any-return]
        return lookup(self._call(self._request(input, offsets, per_sample_weights)))

    def _pooling(self) -> Pooling | None:
        return self.mode

    def _request(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Request:
        self._check_indices(input, "ids")
        weights = per_sample_weights
        if weights is not None and weights.shape != input.shape:
            raise self._refuse(
                f"per_sample_weights has shape {tuple(weights.shape)}, "
                f"want that of the ids, {tuple(input.shape)}"
            )
        if input.dim() == 2 and offsets is None:
            if input.is_nested:
                weights = None if weights is None else weights.values()
                return self._bags(input.values(), input.offsets(), weights)  # type: ignore[attr-defined]
            bags, length = input.shape
            offsets = _even_offsets(bags, length, input.device)
            weights = None if weights is None else weights.reshape(-1)
            return self._bags(input.reshape(-1), offsets, weights)
        if input.dim() != 1 or offsets is None:
            raise self._refuse(
                f"got {input.dim()}-D ids {'without' if offsets is None else 'with'} offsets, "
                "want 1-D ids with offsets or 2-D ids without"
            )
        self._check_indices(offsets, "offsets")
        if offsets.dim() != 1:
            raise self._refuse(f"offsets has shape {tuple(offsets.shape)}, want one dimension")
        if not self.include_last_offset:
            offsets = nn.functional.pad(offsets, (0, 1), value=input.shape[0])
        return self._bags(input, offsets, weights)

    def _bags(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Request:
        """The offsets include the last."""
        if offsets.device != ids.device:  # Arrays on two devices would all go through the host.
            offsets = offsets.to(ids.device)
        if weights is not None:
            if self.mode != "sum":
                raise self._refuse(f"per_sample_weights needs mode 'sum', not {self.mode!r}")
            weights = weights.float().contiguous()
        by_rows = needs_gradient(weights) or None
        feature = Feature(
            self.table, ids, offsets, self.mode, weights, self.scale_grad_by_freq, by_rows
        )
        return Request(self._pending, feature, (max(offsets.shape[0] - 1, 0), self.embedding_dim))
