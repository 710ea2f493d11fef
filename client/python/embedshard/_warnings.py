"""The warnings that the package gives."""

import inspect
import warnings


class EmbedshardWarning(UserWarning):
    """Something that is allowed, and is likely to go wrong."""


def warn(message: str) -> None:
    """Gives an EmbedshardWarning, from the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("embedshard."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, EmbedshardWarning, stacklevel=level)
