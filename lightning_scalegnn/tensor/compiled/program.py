"""Recorded calls as a Python function of local tensors, and how autograd differentiates its compiled form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.lazy import saving_for_writes
from lightning_scalegnn.tensor.sharded import TorchFunction
from scalegnn_kernels.autograd import RawFunction

Runner = Callable[..., tuple[Tensor, ...]]


class Mode(NamedTuple):
    """The settings under which calls were made."""

    has_gradients: bool
    device_type: str
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device_type: str) -> "Mode":
        autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return cls(torch.is_grad_enabled(), device_type, autocast)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.has_gradients):
            if self == Mode.now(self.device_type):
                yield
                return
            with torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None):
                yield


class ProgramInput(NamedTuple):
    row_dim: int | None  # `None` for an ordinary tensor, such as a weight
    shape: tuple[int, ...]  # without the rows
    dtype: torch.dtype
    requires_grad: bool


@dataclass(frozen=True)
class RowProgram:
    """It is the same for batches of any size, and on all ranks.

    Attributes:
        parameters: The names that `lines` have for the inputs.
        functions: What `lines` call as `f0`, `f1` and so on.
        reached: For each output, the numbers of the inputs that its gradient reaches.
    """

    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    functions: tuple[TorchFunction, ...]
    inputs: tuple[ProgramInput, ...]
    reached: tuple[frozenset[int], ...]
    mode: Mode

    def function(self, name: str = "as_written") -> Runner:
        """A new function from the local inputs to the local outputs."""
        names: dict[str, Any] = {f"f{number}": function for number, function in enumerate(self.functions)}
        names.update(__name__=__name__, torch=torch)
        source = "\n ".join([f"def {name}({', '.join(self.parameters)}):", *self.lines])
        exec(compile(source, "<compiled part>", "exec"), names)
        return names[name]

    def run(self, runner: Runner, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Call a compiled form of the function."""
        if not any(self.reached):
            return runner(*(tensor.detach() for tensor in inputs))
        with saving_for_writes():
            return _Compiled.apply(self, runner, *inputs)


class _Compiled(RawFunction):
    """torch's compiled backward runs once, and has no derivative. So any other pass takes the uncompiled function.

    Which inputs get a gradient depends on the program alone. Their sums over the replica are collectives, and a rank
    with too few rows for the compiled form must make the same ones.
    """

    @staticmethod
    def forward(ctx: Any, program: RowProgram, runner: Runner, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.program = program
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        with torch.enable_grad():
            outputs = runner(*leaves)
        ctx.graph = (leaves, outputs)
        results = tuple(output.detach() for output in outputs)
        constants = [result for result, reached in zip(results, program.reached, strict=True) if not reached]
        ctx.mark_non_differentiable(*constants)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        program: RowProgram = ctx.program
        is_differentiated = torch.is_grad_enabled()
        if is_differentiated or ctx.graph is None:
            with program.mode.restored():
                inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]  # One may come from another.
                outputs = program.function()(*inputs)
        else:
            inputs, outputs = ctx.graph
            ctx.graph = None
        given = [number for number, grad in enumerate(grads) if grad is not None and program.reached[number]]
        wanted = sorted(frozenset().union(*(program.reached[number] for number in given)))
        found = {}
        if wanted:
            gradients = torch.autograd.grad(
                [outputs[number] for number in given],
                [inputs[number] for number in wanted],
                [grads[number] for number in given],
                create_graph=is_differentiated,
                materialize_grads=True,
            )
            found = dict(zip(wanted, gradients, strict=True))
        return None, None, *map(found.get, range(len(inputs)))
