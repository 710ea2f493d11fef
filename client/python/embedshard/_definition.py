"""What a table is: its shape, optimizer and initial values. The C++ client checks the values."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

DType: TypeAlias = Literal["float32", "float16", "bfloat16"]
Sharding: TypeAlias = Literal["auto", "rows", "table"]
Decay: TypeAlias = Literal["none", "l2", "decoupled"]
WhenFull: TypeAlias = Literal["refuse", "evict_least_recent", "evict_least_frequent"]


@dataclass(frozen=True)
class RowwiseAdagrad:
    """Adagrad with one accumulator for each row, as in FBGEMM.

    A `max_norm` above 0 clips each updated row after its step.
    """

    lr: float = 0.01
    _: KW_ONLY
    eps: float = 1e-8
    initial_accumulator: float = 0.0
    weight_decay: float = 0.0
    weight_decay_mode: Decay = "none"
    max_norm: float = 0.0


@dataclass(frozen=True)
class Adagrad:
    """As `torch.optim.Adagrad` on sparse gradients."""

    lr: float = 0.01
    _: KW_ONLY
    eps: float = 1e-10
    initial_accumulator: float = 0.0
    weight_decay: float = 0.0
    weight_decay_mode: Decay = "l2"


@dataclass(frozen=True)
class SGD:
    """As `torch.optim.SGD` without momentum."""

    lr: float = 0.001
    _: KW_ONLY
    weight_decay: float = 0.0
    weight_decay_mode: Decay = "l2"


@dataclass(frozen=True)
class Adam:
    """As `torch.optim.SparseAdam`. Decay is as Adam's, or with "decoupled" as AdamW's."""

    lr: float = 0.001
    _: KW_ONLY
    eps: float = 1e-8
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.0
    weight_decay_mode: Decay = "l2"


@dataclass(frozen=True)
class Ftrl:
    """FTRL-Proximal, of McMahan et al. (2013). `lr` is their alpha, and `l1` makes weights 0."""

    lr: float = 0.01
    _: KW_ONLY
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 1.0
    initial_accumulator: float = 0.0


@dataclass(frozen=True)
class Normal:
    """Initial values from a normal distribution."""

    mean: float = 0.0
    std: float = 0.01


@dataclass(frozen=True)
class Uniform:
    """Initial values from a uniform distribution."""

    low: float
    high: float


@dataclass(frozen=True)
class Constant:
    """The same initial value everywhere."""

    value: float = 0.0


Optimizer: TypeAlias = RowwiseAdagrad | Adagrad | SGD | Adam | Ftrl
Initializer: TypeAlias = Normal | Uniform | Constant

DEFAULT_INIT = Normal()


@dataclass(frozen=True)
class TableDefinition:
    """The arguments of `Fleet.table`. An existing table's `sharding` is never "auto"."""

    name: str
    rows: int | None
    dim: int
    optimizer: Optimizer
    dtype: DType = "float32"
    padding_id: int | None = None
    sharding: Sharding = "auto"
    init: Initializer = DEFAULT_INIT
    seed: int = 0
    capacity: int | None = None
    when_full: WhenFull = "refuse"
    admit_after: int = 1
    time_to_live: int = 0
    gpu_budget_bytes: int | None = None
    unknown_as_zeros: bool = False
