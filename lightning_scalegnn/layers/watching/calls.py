"""One call of a torch function, as the parts of the watch get it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch_geometric import EdgeIndex

from lightning_scalegnn.utils.brackets import no_model


@dataclass(frozen=True)
class Call:
    """It has been made.

    Attributes:
        name: The function's, without underscores at its ends.
        values: All arguments, with the items of lists one by one.
        results: The tensors that it returned or wrote to.
        is_models: Whether a model made it, and neither a metric nor this package, which works on a rank's own rows.
    """

    func: Any
    name: str
    args: Sequence[object]
    options: Mapping[str, object]
    values: list[object]
    results: list[Tensor]
    is_models: bool

    @classmethod
    def of(cls, func: Any, args: Sequence[object], options: Mapping[str, object], out: object) -> Self:
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        values = flattened([*args, *(value for key, value in options.items() if key != "out")])
        values = [value.as_tensor() if isinstance(value, EdgeIndex) else value for value in values]
        results = tensors_among([args[0] if name == "setitem" else out])
        return cls(func, name, args, options, values, results, is_models=not no_model.is_open)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_among(self.values)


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
