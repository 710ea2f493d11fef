"""File names, as the bindings take them."""

import os
from typing import TypeAlias

from embedshard._errors import InvalidArgumentError

Path: TypeAlias = str | os.PathLike[str]


def text_of(path: Path, what: str) -> str:
    """Returns the path as a string."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise InvalidArgumentError(f"{what} is {path!r}, want a string or a path")
    return text
