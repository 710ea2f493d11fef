"""What the trainers' callbacks do with a model. Every rank must call these."""

from torch import nn

from embedshard import Fleet, InvalidArgumentError
from embedshard.torch._optimizer import Optimizer, pendings_of
from embedshard.torch._ranks import Ranks
from embedshard.torch._restore import restore


def _optimizer_on(model: nn.Module, fleet: Fleet) -> Optimizer | None:
    owners = dict.fromkeys(pending.optimizer() for pending in pendings_of(model))
    optimizers = [owner for owner in owners if isinstance(owner, Optimizer)]
    if len(optimizers) > 1 or any(optimizer._fleet is not fleet for optimizer in optimizers):
        raise InvalidArgumentError(
            "the callback needs the model's tables to have one optimizer, on its own connection"
        )
    return optimizers[0] if optimizers else None


def save_model(model: nn.Module, fleet: Fleet, name: str, keep: int) -> str:
    """Returns the checkpoint's name, which is the one that rank 0 has given."""
    if (optimizer := _optimizer_on(model, fleet)) is not None:
        return optimizer.save(name, keep=keep).name
    return Ranks(None).on_first(lambda: fleet.save(name, keep=keep).name)


def restore_model(model: nn.Module, fleet: Fleet, name: str) -> None:
    """The model need not have been offloaded yet."""
    if (optimizer := _optimizer_on(model, fleet)) is not None:
        optimizer.restore(name)
    else:
        restore(fleet, name)
