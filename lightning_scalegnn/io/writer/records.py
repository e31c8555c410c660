"""A stream's attributes on their way through a sort: checked, packed into records, and written out."""

import math
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import FEATURES
from lightning_scalegnn.graph.store.format import DTYPES, ArrayWriter, dtype_name
from lightning_scalegnn.graph.validation import first_not_finite, not_finite
from lightning_scalegnn.utils.memory import as_bytes


class Records:
    """The attributes of the nodes, or of the edges. The first run fixes their names, dtypes and shapes.

    Args:
        kind: "node" or "edge".
        feature_dtype: What `x` is cast to, if anything.
        warns: Whether features that are not finite get a warning.
    """

    def __init__(self, kind: str, feature_dtype: torch.dtype | None = None, warns: bool = True) -> None:
        self.kind, self.count, self._warns = kind, 0, warns
        self.layout: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        self._feature_dtype = feature_dtype
        self.not_finite: set[str] = set()

    def pack(self, keys: Mapping[str, Tensor], run: Mapping[str, Tensor]) -> np.ndarray:
        """One record a row, with the integer fields `keys`, and the attributes' bytes under "values"."""
        length = len(next(iter(keys.values())))
        values = {name: self._checked(name, value, length) for name, value in run.items()}
        layout = {name: (value.dtype, tuple(value.shape[1:])) for name, value in values.items()}
        if self.count and layout != self.layout:
            raise ValueError(
                f"From {self.kind} {self.count} on the attributes are {layout}, but before they were {self.layout}. "
                f"Give every {self.kind} the same attributes."
            )
        if not self.count:
            self.layout = layout
        places, width = self._places()
        fields = [(name, key.numpy().dtype) for name, key in keys.items()]
        records = np.empty(length, [*fields, ("values", np.uint8, (width,))])
        for name, key in keys.items():
            records[name] = key.numpy()
        for name, place in places.items():
            records["values"][:, place] = as_bytes(values[name]).reshape(length, place.stop - place.start)
        self.count += length
        return records

    def unpack(self, records: np.ndarray, writers: Mapping[str, ArrayWriter]) -> None:
        for name, place in self._places()[0].items():
            writers[name].append(records["values"][:, place])

    def _places(self) -> tuple[dict[str, slice], int]:
        places, width = {}, 0
        for name, (dtype, shape) in self.layout.items():
            places[name] = slice(width, width + math.prod(shape) * dtype.itemsize)
            width = places[name].stop
        return places, width

    def _checked(self, name: str, value: Tensor, length: int) -> Tensor:
        if value.dim() == 0 or len(value) != length:
            raise ValueError(
                f"`{name}` has shape {list(value.shape)} in a run of {length} {self.kind}s. Give it one row for each "
                f"{self.kind}."
            )
        check_dtype(name, value)
        is_watched = name in FEATURES and name not in self.not_finite
        if is_watched and (message := not_finite(name, value, self.kind, self.count)):
            self.not_finite.add(name)
            if self._warns:
                warnings.warn(message, stacklevel=2)
        if name != "x" or self._feature_dtype in (None, value.dtype):
            return value
        cast = value.to(self._feature_dtype)
        if at := first_not_finite(cast.where(value.isfinite(), 0)):
            raise ValueError(
                f"`x` holds {float(value[at]):g} at node {self.count + at[0]}, but {dtype_name(cast.dtype)} ends at "
                f"{torch.finfo(cast.dtype).max:g}. Scale the features, or choose a `--dtype` with a wider range."
            )
        return cast


def check_dtype(name: str, value: Tensor) -> None:
    if value.dtype not in DTYPES.values():
        raise TypeError(f"`{name}` has dtype {value.dtype}, which a store cannot hold. Use one of {list(DTYPES)}.")
