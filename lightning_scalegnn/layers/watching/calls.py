"""One call of a torch function, as the parts of the watch get it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch_geometric import EdgeIndex

from lightning_scalegnn.utils.callsite import frames

_NO_MODELS = ("lightning_scalegnn", "scalegnn_kernels", "torchmetrics")


@dataclass(frozen=True)
class Call:
    """It has been made.

    Attributes:
        name: The function's, without underscores at its ends.
        values: All arguments, with the items of lists one by one.
        results: The tensors that it returned or wrote to.
        is_scripted: Whether TorchScript made it.
    """

    func: Any
    name: str
    args: Sequence[object]
    options: Mapping[str, object]
    values: list[object]
    results: list[Tensor]
    is_scripted: bool

    @classmethod
    def of(
        cls, func: Any, args: Sequence[object], options: Mapping[str, object], out: object, is_scripted: bool = False
    ) -> Self:
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        values = flattened([*args, *(value for key, value in options.items() if key != "out")])
        values = [value.as_tensor() if isinstance(value, EdgeIndex) else value for value in values]
        results = tensors_among([args[0] if name == "setitem" else out])
        return cls(func, name, args, options, values, results, is_scripted)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_among(self.values)

    def is_models(self) -> bool:
        """Whether a model made it, and neither a metric nor this package, which works on a rank's own rows."""
        if self.is_scripted:
            return True
        caller = None
        for package, frame in frames():
            if frame.f_code.co_name == "__torch_function__":
                caller = None
            elif caller is None and package != "torch":
                caller = package
        return caller not in _NO_MODELS


def flattened(values: Iterable[object]) -> list[object]:
    flat: list[object] = []
    for value in values:
        if isinstance(value, tuple | list | dict):
            flat += flattened(value.values() if isinstance(value, dict) else value)
        else:
            flat.append(value)
    return flat


def tensors_among(values: Iterable[object]) -> list[Tensor]:
    return [value for value in flattened(values) if isinstance(value, Tensor)]
