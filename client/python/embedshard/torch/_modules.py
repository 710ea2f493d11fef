"""`Embedding` and `EmbeddingBag`, called as their namesakes in `torch.nn` are."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from embedshard import Error, Feature, InvalidArgumentError, Pooling, Table, _core
from embedshard.torch import _step_records
from embedshard.torch._flags import new_flag
from embedshard.torch._ignored import Part, Source
from embedshard.torch._joint_lookup import Request
from embedshard.torch._lookup import Call, Prefetched, lookup, needs_gradient, prefetch
from embedshard.torch._max_norm import limit_norms, renorm
from embedshard.torch._misuse import note_load_into_copy
from embedshard.torch._pending import Pending
from embedshard.torch._rows import upload

_INDEX_TYPES = (torch.int64, torch.int32, torch.uint64)


class NoWeightError(Error, AttributeError):
    """A use of `.weight`. As an AttributeError, it lets `hasattr` say no."""


@functools.lru_cache(maxsize=256)
def _even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Later steps use them too.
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
            self._pending.note_frozen_or_thawed()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._pending.set_flag(self.flag)  # Some conversions make a new parameter.
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if destination.pop(prefix + "flag", None) is not None:
            _step_records.record(self._pending, destination, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if "flag" in self._parameters:  # The dictionary is load_state_dict's own copy.
            state_dict[prefix + "flag"] = self.flag
            with_rows = self._take_rows(state_dict, prefix, rest[-1])
            _step_records.check(self._pending, rest[0], with_rows)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _take_rows(self, state_dict: Any, prefix: str, errors: list[str]) -> list[str]:
        """Takes any weights out of the state and uploads them. Returns their tables' names."""
        raise NotImplementedError

    def _check_real(self, ids: object) -> None:
        if isinstance(ids, FakeTensor):
            raise Error(
                f"table '{self._pending.tables[0].name}': a model on a fleet cannot be exported; "
                "first es.torch.onload(model)"
            )


class TableModule(FlagModule):
    """One whose rows are in `table`."""

    # Set if the table has no padding_id, so that `.weight` can train that row too.
    _own_padding: int | None = None

    def __init__(
        self, table: Table, scale_grad_by_freq: bool, max_norm: float | None, norm_type: float
    ) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise InvalidArgumentError(
                f"{type(self).__name__}: got {type(table).__name__}, want a table from fleet.table"
            )
        self.scale_grad_by_freq = scale_grad_by_freq
        self.max_norm, self.norm_type = max_norm, norm_type
        flag = new_flag(torch.float32, torch.get_default_device())
        self._attach(Pending([table], flag), table.name)

    def _attach(self, pending: Pending, path: str) -> None:
        self._pending = pending
        self._path = path
        self.flag = pending.flag
        self._packings: dict[tuple[Pooling | None, bool], _core.Packing] = {}
        self.table = pending.tables[0]
        vars(self).pop("num_embeddings", None)  # It is the table's, which can be altered.
        self.embedding_dim = self.table.dim
        self.padding_idx = self.table.definition.padding_id
        self._parts = [Part(0, self.padding_idx, self.table.dim)]

    @property
    def num_embeddings(self) -> int:
        """The table's rows, unless it has been set."""
        return int(vars(self).get("num_embeddings", self.table.rows))

    @num_embeddings.setter
    def num_embeddings(self, value: int) -> None:
        vars(self)["num_embeddings"] = value

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise self._no_weight()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._set_weight(value)
        else:
            super().__setattr__(name, value)

    def _set_weight(self, value: Any) -> None:
        raise self._no_weight()

    def _no_weight(self) -> NoWeightError:
        return NoWeightError(
            f"{type(self).__name__} '{self._path}' has no weight: its rows are in the fleet's "
            f"table '{self.table.name}'. Offload with weight='gather' to have one, or call the "
            "module with the ids that you need"
        )

    def extra_repr(self) -> str:
        return repr(self.table)

    def _take_rows(self, state_dict: Any, prefix: str, errors: list[str]) -> list[str]:
        if (weight := state_dict.pop(prefix + "weight", None)) is None:
            return []
        self._load_rows(weight, prefix, errors)
        return [self.table.name]

    def _load_rows(self, weight: object, prefix: str, errors: list[str]) -> None:
        shape = self.table.rows, self.table.dim
        if self.table.keyed and isinstance(weight, Tensor) and weight.dim() == 2:
            shape = (min(len(weight), self.table.rows), self.table.dim)
        if self._pending.read_only:
            errors.append(f"{prefix}weight would replace the rows of a table that was attached")
        elif not isinstance(weight, Tensor) or weight.is_meta or weight.shape != shape:
            got = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
            errors.append(f"{prefix}weight is {got}, want a tensor with data, of shape {shape}")
        else:
            if self._pending.is_copy:
                note_load_into_copy(self._pending)
            upload(self.table, weight)
            self._pending.clock.changes += 1

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, *args: Any, exact: bool = False, **kwargs: Any) -> Prefetched:
        """Begins a call with these arguments. To finish it, call the module with the result.

        Its rows have the steps that were taken before this call, and no later one. With `exact`,
        they have every step that is taken before it is finished.
        """
        self._check_plain("be prefetched")
        return Prefetched(self, prefetch(self._call(self._request(*args, **kwargs)), bool(exact)))

    def _check_plain(self, what: str) -> None:
        """For a use that passes over `forward`."""
        if self.max_norm is not None or self._own_padding is not None:
            option = "padding_idx and weight='gather'" if self.max_norm is None else "max_norm"
            raise self._refuse(f"a module with {option} cannot {what}")

    def _pooling(self) -> Pooling | None:
        return None

    def _call(self, request: Request) -> Call:
        pending, feature, shape, source = request
        settings = self._pooling(), bool(self.scale_grad_by_freq)
        if (packing := self._packings.get(settings)) is None:
            packing = _core.make_packing([(self.table, 0, *settings, False)], 1)
            self._packings[settings] = packing
        ids, weights, by_rows = feature.ids, feature.per_sample_weights, bool(feature.by_rows)
        batch = pending.fleet._client.pack(packing, ids, feature.offsets, weights, by_rows)
        return Call(pending, batch, shape, ids.device, weights if by_rows else None, source)

    def _request(self, *args: Any, **kwargs: Any) -> Request:
        """Takes the arguments of `forward`."""
        raise NotImplementedError

    def _refuse(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"table '{self.table.name}': {problem}")

    def _check_indices(self, tensor: object, what: str) -> None:
        if type(tensor) is not Tensor:
            self._check_real(tensor)
        if not isinstance(tensor, Tensor) or tensor.dtype not in _INDEX_TYPES:
            got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise self._refuse(f"got {got} for {what}, want an int32, int64 or uint64 tensor")


class Embedding(TableModule):
    """As `nn.Embedding`. The table's `padding_id` is its `padding_idx`."""

    def __init__(
        self,
        table: Table,
        scale_grad_by_freq: bool = False,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
    ) -> None:
        super().__init__(table, scale_grad_by_freq, max_norm, norm_type)

    # A graph break: Inductor may overwrite a gradient that an operator of its graph keeps.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor | Prefetched) -> Tensor:
        """Returns a row for each id. The ids have any shape."""
        if isinstance(input, Prefetched):
            return input._finish(self)  # type: ignore[no-any-return]
        request = self._request(input)
        if self.max_norm is not None and self._pending.read_only:
            return limit_norms(lookup(self._call(request)), self.max_norm, self.norm_type)
        if self.max_norm is not None:
            renorm(self._pending, request.feature.ids, self.max_norm, self.norm_type)
        rows = lookup(self._call(request))
        if self._own_padding is not None and rows.requires_grad:
            return torch.where((input == self._own_padding)[..., None], rows.detach(), rows)
        return rows

    def _request(self, input: Tensor) -> Request:
        self._check_indices(input, "ids")
        ids = input if input.dim() == 1 else input.reshape(-1)
        feature = Feature(self.table, ids, scale_grad_by_freq=self.scale_grad_by_freq)
        source = None if self.padding_idx is None else Source(ids, None, self._parts, 1, False)
        return Request(self._pending, feature, (*input.shape, self.embedding_dim), source)


class EmbeddingBag(TableModule):
    """As `nn.EmbeddingBag`. The table's `padding_id` is its `padding_idx`."""

    def __init__(
        self,
        table: Table,
        mode: Pooling = "mean",
        include_last_offset: bool = False,
        scale_grad_by_freq: bool = False,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
    ) -> None:
        super().__init__(table, scale_grad_by_freq, max_norm, norm_type)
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
        request = self._request(input, offsets, per_sample_weights)
        if self.max_norm is not None:
            renorm(self._pending, request.feature.ids, self.max_norm, self.norm_type)
        return lookup(self._call(request))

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
        shape = max(offsets.shape[0] - 1, 0), self.embedding_dim
        return Request(self._pending, feature, shape, Source(ids, offsets, self._parts, 1, True))
