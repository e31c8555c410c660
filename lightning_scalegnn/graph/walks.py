"""The options of random walks. Checkpoints hold them as hyperparameters under this module's name, so it must stay."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Walks:
    """What to walk. The arguments are those of PyG's `MetaPath2Vec`.

    Args:
        metapath: Edge types, each starting where the one before ends. `None` in a graph without types.
        walk_length: Steps in a walk. The metapath repeats.
        context_size: Nodes in a window.
        walks_per_node: In each epoch, from each node of the first type.
        num_negative_samples: For each walk, so many more that go from its start to uniform nodes of the right types.
    """

    metapath: Sequence[str | Sequence[str]] | None = None
    walk_length: int = 20
    context_size: int = 5
    walks_per_node: int = 1
    num_negative_samples: int = 1

    def __post_init__(self) -> None:
        minimums = {"walk_length": 1, "context_size": 2, "walks_per_node": 1, "num_negative_samples": 1}
        for name, least in minimums.items():
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"`{name}` is {value!r}, but must be a whole number of {least} or more.")
        if self.context_size > self.walk_length + 1:
            raise ValueError(
                f"`context_size` is {self.context_size}, but a walk of {self.walk_length} steps has only "
                f"{self.walk_length + 1} nodes. Make the walks longer or the windows shorter."
            )
