"""Updates from the ranks of one training job, each applied exactly once."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

from embedshard import _core
from embedshard._arrays import Array
from embedshard._core import SavedFeature
from embedshard._errors import Error
from embedshard._fleet import Fleet
from embedshard._table import Table

# What the sum of the ranks' gradients is divided by: the world size, the number of ranks that
# have not left, or nothing.
Reduction: TypeAlias = Literal["mean", "mean_of_active", "sum"]

Verb: TypeAlias = Literal["step", "begin_step", "stage"]


class StepResult(NamedTuple):
    """The same on every rank of a synchronous writer.

    Attributes:
        skipped: A rank has skipped the step: no row has changed, and nothing is staged.
        squared_norms: From `stage`, by table name: the squared L2 norm of the rows' gradients, each
            summed over all ranks, then reduced and scaled.
    """

    skipped: bool
    squared_norms: dict[str, float]


class Writer:
    """One rank's handle. It takes one call at a time.

    In each step every rank calls one of `step`, `begin_step`, `stage`, `skip` and `fail`.
    After a `stage` that was not skipped, each calls `commit`, `skip` or `fail`. Errors with the
    codes "INVALID_ARGUMENT" (this rank's input), "ABORTED" (another's) and "RESOURCE_EXHAUSTED"
    change no row, and the writer takes the next step. Any other ends it.

    Args:
        tables: All that it may update. It closes any earlier writer of `job` that has one of them.
        id: The same on all ranks, and from `new_writer_id` at each launch. One rank needs none.
        synchronous: A step is one update made of all ranks' parts. Otherwise each is its own.
        max_staleness: If not synchronous, how many steps a rank may be ahead of the slowest.
        timeout: How many seconds a rank waits for the others. The default is the fleet's.
        accept_half_step: Goes on even if an earlier writer left an update on only some shards.
    """

    def __init__(
        self,
        fleet: Fleet,
        tables: Sequence[Table],
        *,
        id: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        job: str = "",
        synchronous: bool = True,
        max_staleness: int | None = None,
        timeout: float | None = None,
        accept_half_step: bool = False,
    ) -> None:
        self._fleet = fleet
        self._handle = _core.open_writer(
            fleet._client,
            {
                "tables": tables,
                "id": _core.new_writer_id() if id is None and world_size == 1 else id,
                "rank": rank,
                "world_size": world_size,
                "job": job,
                "synchronous": bool(synchronous),
                "max_staleness": max_staleness,
                "timeout": timeout,
                "accept_half_step": bool(accept_half_step),
            },
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _open(self) -> _core.Writer:
        _ = self._fleet._client  # Raises once the fleet is closed.
        return self._handle

    @property
    def _changing(self) -> _core.Writer:
        """For a call that may change rows. A failure here ends the step on the other ranks too."""
        handle = self._open
        try:
            self._fleet._deferred.fetch()
        except Error as error:
            handle.fail(str(error))
            raise
        return handle

    @property
    def staged(self) -> bool:
        """True between a `stage` and its decision."""
        return self._handle.staged()

    def step(
        self,
        features: Sequence[SavedFeature],
        gradients: Sequence[Array],
        *,
        lr: Mapping[str, float] | None = None,
        gradient_scale: Mapping[str, float] | None = None,
        reduction: Reduction = "mean",
        skip_non_finite: bool = False,
    ) -> StepResult:
        """Sends this rank's part, which may be empty, and returns once the update is applied.

        `lr` and `gradient_scale` are by table name. With `skip_non_finite`, a NaN or an infinity
        means `skip` instead of an error.
        """
        options = (lr, gradient_scale, reduction, bool(skip_non_finite))
        return self._send("step", features, gradients, *options)

    def _send(
        self,
        verb: Verb,
        features: Sequence[SavedFeature],
        gradients: Sequence[Array],
        lr: "_core._ByTable",
        gradient_scale: "_core._ByTable",
        reduction: Reduction,
        skip_non_finite: bool,
    ) -> StepResult:
        known_finite = in_stream_order = False
        options = (lr, gradient_scale, reduction, skip_non_finite, known_finite, in_stream_order)
        return StepResult(*getattr(self._changing, verb)(features, gradients, *options))

    def begin_step(
        self,
        features: Sequence[SavedFeature],
        gradients: Sequence[Array],
        *,
        lr: Mapping[str, float] | None = None,
        gradient_scale: Mapping[str, float] | None = None,
        reduction: Reduction = "mean",
        skip_non_finite: bool = False,
    ) -> None:
        """As `step`, but returns once the gradients are copied, and sends them in the background.

        The fleet's later lookups wait for the step. Its failure is raised once: by the first of
        those, or by this writer's next call, which then does nothing else. Each rank needs a
        connection of its own.
        """
        options = (lr, gradient_scale, reduction, bool(skip_non_finite))
        self._send("begin_step", features, gradients, *options)

    def wait(self) -> None:
        """Waits for the step that has been begun, if there is one."""
        self._open.wait()

    def stage(
        self,
        features: Sequence[SavedFeature],
        gradients: Sequence[Array],
        *,
        lr: Mapping[str, float] | None = None,
        gradient_scale: Mapping[str, float] | None = None,
        reduction: Reduction = "mean",
        skip_non_finite: bool = False,
    ) -> StepResult:
        """As `step`, but the shards only hold the update, and say what its norm is."""
        options = (lr, gradient_scale, reduction, bool(skip_non_finite))
        return self._send("stage", features, gradients, *options)

    def commit(
        self,
        *,
        lr: Mapping[str, float] | None = None,
        gradient_scale: Mapping[str, float] | None = None,
    ) -> StepResult:
        """Applies the staged update. `lr` replaces the staged one; the scales multiply."""
        return StepResult(*self._changing.commit(lr, gradient_scale))

    def skip(self) -> None:
        """Makes this step, staged or not, change no row. Waits for the other ranks."""
        self._open.skip()

    def fail(self, reason: str) -> None:
        """Makes this step, staged or not, fail on the other ranks with `reason`."""
        self._open.fail(str(reason))

    def leave(self) -> None:
        """Says that this rank sends no more parts. The others go on without it."""
        self._open.leave()

    def close(self) -> None:
        """Says that this rank takes no more steps, so that no other waits for it."""
        if self._fleet._open_client is not None:
            self._handle.close()


def new_writer_id() -> int:
    """Returns a random id of up to 64 bits, unsigned, for one rank to tell the others."""
    return _core.new_writer_id()
