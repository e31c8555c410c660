"""What a session is told: the user's options, and what only the loop that drives it can know."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from lightning_scalegnn.session.grids import Budget, GridOptions
from lightning_scalegnn.utils.profiling import Profiler

_VALUE_BYTES = {"64-true": 8} | dict.fromkeys(("bf16-mixed", "16-mixed", "bf16-true", "16-true"), 2)
_TRUE_DTYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
_WIRE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Options:
    """The user's choices. Those without a note are `ScaleGNNStrategy`'s arguments of the same names.

    Attributes:
        grids: Its `grid` and `data_parallel`.
        budget: Its `memory_budget` and `offload_dir`.
        precision: In Lightning's notation. The loop casts the module and enters autocast.
        casts_batches: Whether a batch takes a true precision's dtype. If not, the loop casts the module's inputs.
        sync_batchnorm: Whether batch statistics span the replicas.
    """

    grids: GridOptions = field(default_factory=GridOptions)
    budget: Budget = field(default_factory=Budget)
    comm_dtype: str = "auto"
    overlap: bool = True
    strict: bool = False
    shard_tables: bool = True
    shard_tensors: bool = False
    precision: str = "32-true"
    casts_batches: bool = True
    sync_batchnorm: bool = False

    @property
    def batch_dtype(self) -> torch.dtype | None:
        """What a batch's floating-point attributes become, if the precision asks for a cast."""
        return _TRUE_DTYPES.get(self.precision) if self.casts_batches else None

    @property
    def wire_dtype(self) -> torch.dtype | None:
        """What activations travel as. `None` leaves them as they are."""
        if self.comm_dtype in _WIRE_DTYPES:
            return _WIRE_DTYPES[self.comm_dtype]
        return torch.bfloat16 if self.precision.startswith("bf16") else None

    @property
    def value_bytes(self) -> int:
        """The size of one element of an activation."""
        return _VALUE_BYTES.get(self.precision, 4)

    def compared(self) -> dict[str, object]:
        """Those of the strategy's arguments that all ranks must have been given alike, by name."""
        return {
            "grid": self.grids.axes,
            "data_parallel": self.grids.replicas,
            "strict": self.strict,
            "comm_dtype": self.comm_dtype,
            "overlap": self.overlap,
            "shard_tensors": self.shard_tensors,
            "shard_tables": self.shard_tables,
        }


@dataclass(frozen=True)
class Driver:
    """What the loop that drives a session tells it about itself. The functions are asked anew each time.

    Attributes:
        optimizers: Returns those of the run.
        schedulers: Returns their schedulers.
        is_training: Tells the stage, for a loop that changes it without a word. By default it is the latest call's.
            It outlives the run, so it must not keep the loop alive.
        node_counts: The numbers of rows that mark an embedding table as having one for each node.
        averages_weights: Whether the loop keeps an average of the weights, for which tables stay whole.
        owners: What a step can reach apart from the module, by the name that messages give it.
        say: Shows a line of the run's report.
        strategy: The class that takes the options, as advice names it.
        profiler: Gets the time of each phase.
        shows_progress: Whether long passes over offloaded data show a bar.
    """

    optimizers: Callable[[], Sequence[Optimizer]] = list
    schedulers: Callable[[], Sequence[object]] = list
    is_training: Callable[[], bool] | None = None
    node_counts: Collection[int] = ()
    averages_weights: bool = False
    owners: Mapping[str, object] = field(default_factory=dict)
    say: Callable[[str], None] = lambda line: None
    strategy: str = "ScaleGNNStrategy"
    profiler: Profiler | None = None
    shows_progress: bool = False
