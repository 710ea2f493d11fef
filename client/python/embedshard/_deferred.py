"""The lookups of one connection that have been checked, and wait to share a round trip."""

import threading
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext, suppress

from embedshard import _core
from embedshard._arrays import Array
from embedshard._core import SavedFeature
from embedshard._errors import Error, make_error


class DeferredLookup:
    """One batch and its output. It is cancelled if nothing refers to it any more.

    Attributes:
        output: None once it has been written, or has failed.
        kind: Lookups go together only if theirs are equal.
    """

    def __init__(
        self, queue: "DeferredQueue", batch: _core.PackedBatch, output: Array, save: bool
    ) -> None:
        self.output: Array | None = output
        self.kind: Hashable = (batch.gpu(), save)
        self._queue = queue
        self._batch = batch
        self._save = save
        self._saved: SavedFeature | None = None
        self._failure: tuple[str, str] | None = None

    @property
    def waiting(self) -> bool:
        """False once it has been fetched, or has failed."""
        return self.output is not None

    def finish(self) -> None:
        """Fetches all that wait, if this is one of them. Raises if it has failed."""
        if self.waiting:
            self._queue.fetch()
        if self._failure is not None:
            raise make_error(*self._failure)

    def saved(self) -> SavedFeature:
        """Returns what its update needs."""
        self.finish()
        assert self._saved is not None
        return self._saved

    def writing(self, together: "list[DeferredLookup]") -> AbstractContextManager[object]:
        """What the outputs of lookups of its kind are written within."""
        return nullcontext()


class DeferredQueue:
    """Any thread may call it."""

    def __init__(self, client: _core.Fleet) -> None:
        self._client: _core.Fleet | None = client
        self._lock = threading.RLock()
        self._waiting: list[weakref.ref[DeferredLookup]] = []

    def add(self, lookup: DeferredLookup) -> None:
        """Leaves it for the next `fetch`."""
        with self._lock:
            self._waiting.append(weakref.ref(lookup, self._forget))

    def _forget(self, reference: "weakref.ref[DeferredLookup]") -> None:
        # The collector may call this anywhere, so it takes no lock.
        with suppress(ValueError):
            self._waiting.remove(reference)

    def fetch(self) -> None:
        """Writes the outputs of all that wait. A failure is that of each that is left."""
        with self._lock:
            if not self._waiting:
                return
            kinds: dict[Hashable, list[DeferredLookup]] = {}
            for reference in self._waiting.copy():
                if (lookup := reference()) is not None and lookup.waiting:
                    kinds.setdefault(lookup.kind, []).append(lookup)
            try:
                for together in kinds.values():
                    self._fetch(together)
            except Error as error:
                for lookup in (lookup for together in kinds.values() for lookup in together):
                    if lookup.waiting:
                        lookup._failure, lookup.output = (error.code, str(error)), None
                self._waiting.clear()
                raise
            self._waiting.clear()

    def _fetch(self, together: list[DeferredLookup]) -> None:
        assert self._client is not None
        first = together[0]
        batches, outputs = [one._batch for one in together], [one.output for one in together]
        try:
            with first.writing(together):
                saved = self._client.lookup_packed(batches, outputs, first._save)
        except Error as error:
            if error.code != "RESOURCE_EXHAUSTED" or len(together) == 1:
                raise
            # They may be too large for one message.
            self._fetch(together[: len(together) // 2])
            self._fetch(together[len(together) // 2 :])
            return
        for index, lookup in enumerate(together):
            lookup._saved, lookup.output = saved[index] if saved else None, None

    def settle(self) -> None:
        """As `fetch`, but leaves a failure to those who read the outputs."""
        with suppress(Error):
            self.fetch()

    def close(self) -> None:
        """Settles, and lets go of the connection."""
        with self._lock:
            self.settle()
            self._client = None
