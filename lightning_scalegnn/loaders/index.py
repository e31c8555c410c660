"""The graph behind a loader's `data`. Loaders of one object share it, and it follows what the user assigns."""

import copy
import math
import os
import warnings
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.batch.ordinary import Originals
from lightning_scalegnn.batch.others import may_hold_ids
from lightning_scalegnn.graph import AnyGraph, Kind, StoreKey, TypedGraph, stores
from lightning_scalegnn.graph.changes import Changes
from lightning_scalegnn.graph.checksums import Indexed, watch_indexed
from lightning_scalegnn.graph.classification import EDGE_NAMES, NODE_NAMES
from lightning_scalegnn.graph.typed import in_memory
from lightning_scalegnn.graph.values import Sparse
from lightning_scalegnn.io.opening import open_graph
from lightning_scalegnn.sampling import Residence
from lightning_scalegnn.sampling.expansion import Neighbourhood
from lightning_scalegnn.sampling.relations import times_name

_HOP_SIZES = ("num_sampled_nodes", "num_sampled_edges")
_OPEN: "WeakValueDictionary[int, GraphIndex]" = WeakValueDictionary()  # by the id of the data, which each holds


class _Form(NamedTuple):
    """What may change while a tensor stays the same object, as through `squeeze_` or an assignment to `.data`."""

    address: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool


class GraphIndex:
    """One `Data`, `HeteroData` or store, indexed for sampling.

    Args:
        earlier: The graph that `data` was before some attributes other than its edges changed.

    Attributes:
        originals: The user's tensors that the graph's host copies cannot stand for, since they are on a device or
            need a gradient.
        objects: The attributes that batches share with `data`, such as a dict of names. The graph lacks them.
    """

    def __init__(self, data: Any, earlier: AnyGraph | None = None) -> None:
        self.data = data
        self.originals: Originals = {}
        self.objects: dict[StoreKey, dict[str, object]] = {}
        self._changes: Changes | None = None
        self._forms: dict[tuple[StoreKey, str], _Form] = {}
        self._watched: dict[tuple[StoreKey, str], Indexed] = {}
        if isinstance(data, str | os.PathLike):
            self.graph = open_graph(data)
            return
        if not isinstance(data, Data | HeteroData):
            what = "a pair of a feature store and a graph store" if isinstance(data, tuple) else type(data).__name__
            raise TypeError(
                f"`data` is {what}, but must be a PyG `Data` or `HeteroData`, or the path of a store, which "
                "`scalegnn convert` writes for a graph that does not fit in memory."
            )
        if earlier is None:
            self.graph = open_graph(_with_tensors(data))
        else:
            self.graph = in_memory(_with_tensors(data), earlier=earlier)
            watch_indexed(data, self.graph)
        self._changes = Changes(data, self.graph)
        self._forms = _forms(data)
        self.originals = _originals(data)
        self.objects = _take_objects(self.graph)
        for own in stores(self.graph).values():  # If `data` is itself a batch, these tell of other hops.
            for name in _HOP_SIZES:
                own.attributes.pop(name, None)

    @classmethod
    def of(cls, data: Any) -> "GraphIndex":
        """The index of `data` as it is now."""
        index = _OPEN.get(id(data))
        if index is None or index._changes is None:
            index = cls(data)
        else:
            index._changes.read_edges()  # torch counts no write through NumPy.
            index.read_watched()
            if not index.is_current() or index.is_watched_written():
                reformed = [f"`{name}`" for (_, name), _ in _forms(data).items() ^ index._forms.items()]
                changed = index._changes.names() + reformed
                has_new_edges = any(name.startswith(("`edge_index`", "`adj_t`")) for name in changed)
                index = cls(data, None if has_new_edges else index.graph)
        if index._changes is not None:  # A store's files may be replaced.
            _OPEN[id(data)] = index
        return index

    def is_current(self) -> bool:
        """Whether no attribute was assigned, deleted or reshaped, and torch has counted no write to the edges."""
        return self._changes is None or (not self._changes.names() and _forms(self.data) == self._forms)

    def watch(self, shape: Neighbourhood) -> None:
        """From now on, notice writes to the times and weights that `shape` names. The sampler reads copies of them."""
        if self._changes is None:
            return
        for key, own in stores(self.graph).items():
            times = [times_name(own, shape.time_attr, kind) for kind in (Kind.NODE, Kind.EDGE)]
            for name in filter(None, [*times, shape.weight_attr]):
                value = self.originals.get(key, {}).get(name, own.tensor(name))
                if value is not None and value.nbytes and (key, name) not in self._watched:
                    self._watched[key, name] = Indexed(key, name, value)

    def is_watched_written(self) -> bool:
        """Whether torch has counted a write to them, or `read_watched` has found one."""
        return any(each.look(0) for each in self._watched.values())

    def read_watched(self) -> None:
        """Find the writes to them that torch does not count. It takes a pass over their values."""
        for each in self._watched.values():
            each.read()

    @cached_property
    def residence(self) -> Residence | None:
        """Where batches are drawn, if the edges are on a device. Their index is far smaller than they are."""
        held = (own.get(name) for own in self.originals.values() for name in ("edge_index", "adj_t"))
        device = next((edges.device for edges in held if edges is not None and not edges.is_cpu), None)
        return None if device is None else Residence(device, math.inf)


def _with_tensors(data: Data | HeteroData) -> Data | HeteroData:
    """As in PyG, an array with a row for each node or edge reaches a batch as a tensor. A memory map stays one."""
    if not any(isinstance(value, np.ndarray) for store in data.stores for value in store.values()):
        return data
    data = copy.copy(data)
    for store in (*data.node_stores, *data.edge_stores):
        for name, value in list(store.items()):
            if isinstance(value, np.ndarray) and (store.is_node_attr(name) or store.is_edge_attr(name)):
                # torch warns of an array that cannot be written to, and refuses one of text.
                with warnings.catch_warnings(action="ignore"), suppress(TypeError):
                    store[name] = torch.from_numpy(value if min(value.strides) >= 0 else value.copy())
    return data


def _forms(data: Data | HeteroData) -> dict[tuple[StoreKey, str], _Form]:
    """Of the dense tensors."""
    return {
        (store._key, name): _Form(value.data_ptr(), value.shape, value.stride(), value.dtype, value.requires_grad)
        for store in data.stores
        for name, value in store.items()
        if type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
    }


def _take_objects(graph: AnyGraph) -> dict[StoreKey, dict[str, object]]:
    """Remove the attributes that every batch would otherwise copy for nothing. They may be large, or have no copy."""
    taken: dict[StoreKey, dict[str, object]] = {}
    for key, own in stores(graph).items():
        names = [name for name, each in own.attributes.items() if each.kind is Kind.OTHER]
        for name in names:
            if _is_object(name, own.attributes[name].value):
                taken.setdefault(key, {})[name] = own.attributes.pop(name).value
    if isinstance(graph, TypedGraph):
        for name, value in list(graph.others.items()):
            if _is_object(name, value):
                taken.setdefault(None, {})[name] = graph.others.pop(name)
    return taken


def _is_object(name: str, value: object) -> bool:
    """Whether a batch has no reason to look at it."""
    if name in NODE_NAMES | EDGE_NAMES or name in (*_HOP_SIZES, "num_nodes"):
        return False
    return not isinstance(value, int | float | str | Sparse) and not may_hold_ids(name, value)


def _originals(data: Data | HeteroData) -> Originals:
    found = {}
    for store in (*data.node_stores, *data.edge_stores):
        tensors = {name: value for name, value in store.items() if isinstance(value, Tensor)}
        for name, value in tensors.items():
            if value.requires_grad and value.layout != torch.strided:
                raise ValueError(
                    f"`{name}` is sparse and needs a gradient, which a batch would not give it. Hold its values in "
                    f"the model and index them with `batch.n_id` or `batch.e_id`, or pass `{name}.detach()`."
                )
        if own := {name: value for name, value in tensors.items() if value.requires_grad or not value.is_cpu}:
            found[store._key] = own
    return found
