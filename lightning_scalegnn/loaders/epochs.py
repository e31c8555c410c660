"""Which epoch a pass over a drop-in loader is, going by torch's generator and by what the loader's sampler was told."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from lightning_scalegnn.loaders.order import OwnSampler


class Teller(Enum):
    """The part of Lightning that has called a sampler's `set_epoch`."""

    TRAINER = auto()
    FABRIC = auto()  # It names its own count of passes, which no checkpoint has.


@dataclass
class SamplerEpochs:
    """Keeps a loader's epoch and its sampler's together.

    Attributes:
        told: The epoch of a sampler of the user's, as the latest pass left it.
        teller: Who has named an epoch to the sampler since then, unless it was the user.
        before_fabric: The epochs of the run that a loop under Fabric has resumed.
    """

    told: int | None
    teller: Teller | None = None
    before_fabric: int = 0

    def take_named(self, sampler: Any) -> int | None:
        """The epoch that a Trainer or the user has named to the sampler since the latest pass."""
        epoch = getattr(sampler, "epoch", None)
        if isinstance(sampler, OwnSampler):
            sampler.epoch = None
        elif epoch == self.told and self.teller is None:
            return None
        if self.teller is Teller.FABRIC or not isinstance(epoch, int):
            return None
        return epoch

    def tell(self, sampler: Any, epoch: int, is_named: bool, state: dict[str, int] | None, first: int) -> None:
        """A sampler keeps its own epoch, unless the loader was given one or a position.

        Args:
            epoch: The pass's.
            is_named: Whether the loader's `set_epoch` chose it.
            state: The loader's, if one was loaded for this pass.
            first: The pass's first step.
        """
        if isinstance(sampler, OwnSampler) or not hasattr(sampler, "set_epoch"):
            return
        own = getattr(sampler, "epoch", None)
        saved = None if state is None else state.get("sampler_epoch")
        if isinstance(own, int) and self.teller is Teller.FABRIC:
            if saved is not None and state is not None:
                self.before_fabric = saved + epoch - state["epoch"] - own
            sampler.set_epoch(own + self.before_fabric)
        if saved is not None and first:
            sampler.set_epoch(saved)
        elif is_named:
            sampler.set_epoch(epoch)
        self.told = getattr(sampler, "epoch", None)


@dataclass
class PassDraws:
    """What a loader's passes have drawn from torch's generator, since it was last seeded with another number.

    Attributes:
        initial_seed: That number.
        epochs: Those of the passes, by what each drew.
    """

    initial_seed: int | None = None
    epochs: dict[int, int] = field(default_factory=dict)
