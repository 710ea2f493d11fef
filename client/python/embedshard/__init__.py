"""A client for embedshard, a parameter server for sharded embedding tables.

Start from `connect` or `local_fleet`. The PyTorch modules are in `embedshard.torch`.
"""

from embedshard._arrays import Array
from embedshard._core import SavedFeature, __version__
from embedshard._credentials import Credentials
from embedshard._definition import (
    SGD,
    Adagrad,
    Adam,
    Constant,
    Ftrl,
    Initializer,
    Normal,
    Optimizer,
    RowwiseAdagrad,
    TableDefinition,
    Uniform,
)
from embedshard._errors import Error, InvalidArgumentError
from embedshard._fleet import Fleet, Prefetched, connect
from embedshard._layout import PartitionStatus, Resized, TablePlacement
from embedshard._local_fleet import LocalFleet, local_fleet
from embedshard._reports import (
    Checkpoint,
    CopyStatus,
    Exported,
    Progress,
    Spread,
    Statistics,
    TableStatus,
    TableSummary,
)
from embedshard._saving import Saving
from embedshard._serving import SavedCheckpoint, open_checkpoint
from embedshard._table import Feature, Pooling, Table
from embedshard._warnings import EmbedshardWarning
from embedshard._writer import Reduction, StepResult, Writer, new_writer_id

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Array",
    "Checkpoint",
    "Constant",
    "CopyStatus",
    "Credentials",
    "EmbedshardWarning",
    "Error",
    "Exported",
    "Feature",
    "Fleet",
    "Ftrl",
    "Initializer",
    "InvalidArgumentError",
    "LocalFleet",
    "Normal",
    "Optimizer",
    "PartitionStatus",
    "Pooling",
    "Prefetched",
    "Progress",
    "Reduction",
    "Resized",
    "RowwiseAdagrad",
    "SavedCheckpoint",
    "SavedFeature",
    "Saving",
    "Spread",
    "Statistics",
    "StepResult",
    "Table",
    "TableDefinition",
    "TablePlacement",
    "TableStatus",
    "TableSummary",
    "Uniform",
    "Writer",
    "__version__",
    "connect",
    "local_fleet",
    "new_writer_id",
    "open_checkpoint",
]
