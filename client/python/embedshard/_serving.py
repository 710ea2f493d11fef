"""Checkpoints that are read without a fleet, and what all exports share."""

import os
import tempfile
from collections.abc import Callable
from typing import Literal, TypeAlias

from embedshard import _core, _parquet
from embedshard._definition import TableDefinition
from embedshard._errors import InvalidArgumentError
from embedshard._paths import Path, text_of
from embedshard._reports import Checkpoint, Exported, Progress

ExportType: TypeAlias = Literal["float32", "float16", "bfloat16", "int8"]
# Writes safetensors at a path, in a type or as stored.
_Write: TypeAlias = Callable[[str, str | None], tuple[int | None, int, int]]


def export(write: _Write, path: Path, dtype: ExportType | None, stored: str) -> Exported:
    """Writes the format that the path's suffix asks for."""
    text = text_of(path, "path")
    if not text.lower().endswith(".parquet"):
        return Exported(*write(text, dtype))
    if dtype == "bfloat16":
        raise InvalidArgumentError("Parquet has no bfloat16; float32 holds the same values")
    _parquet.check_installed()
    try:
        with tempfile.TemporaryDirectory(".unfinished", dir=os.path.dirname(text) or ".") as folder:
            rows, result = os.path.join(folder, "rows"), os.path.join(folder, "parquet")
            exported = Exported(*write(rows, dtype or stored.replace("bfloat16", "float32")))
            _parquet.convert(rows, result)
            os.replace(result, text)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {text}: {error.strerror or error}") from None
    return exported


class SavedCheckpoint:
    """A checkpoint's files, from `open_checkpoint`.

    Attributes:
        info: Its name, time and steps.
        tables: Their definitions, by name.
    """

    def __init__(self, directory: str, name: str, namespace: str) -> None:
        self._handle = _core.open_checkpoint(directory, name, namespace)
        self._place = os.path.abspath(directory), namespace
        self.info = Checkpoint(*self._handle.info())
        self.tables: dict[str, TableDefinition] = {t.name: t for t in self._handle.tables()}

    def __repr__(self) -> str:
        return f"SavedCheckpoint({self._place[0]!r}, {self.info.name!r})"

    def export(
        self,
        table: str,
        path: Path,
        *,
        dtype: ExportType | None = None,
        since: "str | SavedCheckpoint | None" = None,
        progress: Progress | None = None,
    ) -> Exported:
        """As `Table.export`. `since` may be the name of another checkpoint in this directory."""
        if isinstance(since, str):
            since = SavedCheckpoint(self._place[0], since, self._place[1])
        base = handle_of(since)
        stored = next((t.dtype for t in self.tables.values() if t.name == table), "float32")
        return export(
            lambda to, kind: self._handle.export(table, to, kind, base, progress),
            path,
            dtype,
            stored,
        )


def handle_of(since: SavedCheckpoint | None) -> _core.SavedCheckpoint | None:
    if not isinstance(since, SavedCheckpoint | None):
        raise InvalidArgumentError(f"since is {since!r}, want a checkpoint from open_checkpoint")
    return None if since is None else since._handle


def open_checkpoint(directory: Path, name: str, *, namespace: str | None = None) -> SavedCheckpoint:
    """Opens a checkpoint in the shards' `--checkpoint_dir`, or in a copy of it. Needs no fleet."""
    return SavedCheckpoint(
        text_of(directory, "directory"), name, "" if namespace is None else namespace
    )
