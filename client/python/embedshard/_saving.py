"""A save that goes on after its call has returned."""

from collections.abc import Callable

from embedshard._reports import Checkpoint


class Saving:
    """A save that is being written, from `begin_save`. Dropping it stops nothing."""

    def __init__(self, done: Callable[[], bool], wait: Callable[[], Checkpoint]) -> None:
        self._done = done
        self._wait = wait

    def done(self) -> bool:
        """Says whether it has ended, in success or in failure."""
        return self._done()

    def wait(self) -> Checkpoint:
        """Returns the checkpoint once it exists, or raises the save's failure."""
        return self._wait()
