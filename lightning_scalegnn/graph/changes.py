"""Notices what has changed in a `Data` or `HeteroData` since it was indexed: its attributes, or its edges' values."""

import copy
import weakref
from typing import Any

from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.graph.checksums import indexed
from lightning_scalegnn.graph.typed import AnyGraph, StoreKey

_Key = tuple[StoreKey, str]


class Changes:
    """Once the user has dropped an unchanged `data`, this holds none of its tensors, so that ranks can share them."""

    def __init__(self, data: Data | HeteroData, graph: AnyGraph) -> None:
        self._class = type(data)
        self._fields: dict[str, Any] | None = vars(data)  # They outlive the object, which a script may drop.
        self._data: weakref.ref | None = weakref.ref(data, self._dropped)
        values = self._values()
        self._known = {key: weakref.ref(value) if isinstance(value, Tensor) else value for key, value in values.items()}
        self._indexed = indexed(graph)

    def read_edges(self) -> None:
        """Find writes through NumPy or `.data`, which torch does not count. It takes a pass over the edges."""
        if self._fields is not None:
            for each in self._indexed:
                each.read()

    def names(self) -> list[str]:
        """Of the attributes that differ, as a message would put them."""
        if self._fields is None:
            return []
        values = self._values()
        changed = dict.fromkeys(key for key in self._known | values if not self._is_same(key, values)) | self._written()
        return [f"`{name}`" if owner is None else f"`{name}` of {owner!r}" for owner, name in changed]

    def data(self) -> Data | HeteroData:
        """The graph as it is now."""
        data = None if self._data is None else self._data()
        return copy.copy(self._shell()) if data is None else data

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank needs the graph only if it has changed."""
        if not self.names():
            return vars(self) | {"_fields": None, "_data": None, "_known": {}, "_indexed": []}
        values = self._values()
        written = self._written()
        known = {key: values[key] if self._is_same(key, values) and key not in written else ... for key in self._known}
        return vars(self) | {"_fields": vars(copy.copy(self._shell())), "_data": None, "_known": known, "_indexed": []}

    def _dropped(self, _: object) -> None:
        self._data = None
        self.read_edges()
        if not self.names():
            self._fields = None

    def _written(self) -> dict[_Key, None]:
        return {(each.owner, each.name): None for each in self._indexed if each.look(0)}

    def _is_same(self, key: _Key, values: dict[_Key, Any]) -> bool:
        if key not in values or key not in self._known:
            return False
        value, known = values[key], self._known[key]
        if isinstance(known, weakref.ref):
            return known() is value
        return known is value or (
            isinstance(value, int | float | str) and type(known) is type(value) and known == value
        )

    def _shell(self) -> Data | HeteroData:
        shell = object.__new__(self._class)
        vars(shell).update(self._fields or {})
        return shell

    def _values(self) -> dict[_Key, Any]:
        if self._fields is None:
            return {}
        values = {(store._key, name): value for store in self._shell().stores for name, value in store._mapping.items()}
        for (key, name), value in list(values.items()):
            if isinstance(value, SparseTensor):  # `set_value_` gives the same matrix other values.
                values[key, f"{name}.storage.value()"] = value.storage.value()
        return values
