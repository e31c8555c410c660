"""Watches one real step, on sharded or ordinary tensors, for a sum over edges or nodes that nothing normalises."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch_geometric import EdgeIndex
from torch_geometric.data.data import BaseData
from torch_geometric.nn import MessagePassing, global_add_pool
from torch_geometric.nn.aggr import Aggregation, SumAggregation
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.layers import catalogue, sums
from lightning_scalegnn.layers.call import LayerCall
from lightning_scalegnn.layers.sums import Verdict
from lightning_scalegnn.layers.watching.axes import Axes
from lightning_scalegnn.layers.watching.calls import Call, flattened, tensors_among
from lightning_scalegnn.layers.watching.degrees import MAY_SUM, Degrees
from lightning_scalegnn.layers.watching.depth import Depth
from lightning_scalegnn.layers.watching.findings import Cause, Findings
from lightning_scalegnn.layers.watching.outside import Outside
from lightning_scalegnn.layers.watching.pooling import Pooling
from lightning_scalegnn.layers.watching.scripts import Scripts
from lightning_scalegnn.tensor import ShardedAdjacency
from lightning_scalegnn.utils import metric_functions
from lightning_scalegnn.utils.brackets import Bracket
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.patching import redirected

_ADJACENCY = re.compile("edge_index|adj")
_MAY_HOP = re.compile(rf"{MAY_SUM.pattern}|matmul|mm$|^forward$")
_adding_pool = Bracket()  # PyG's `global_add_pool`

current: "Watch | None" = None  # while a step is watched


class Watch(TorchFunctionMode):
    """Hands each call of the step to the parts in `watching/`, and changes no value.

    Args:
        is_rescaled: Whether `rescale` makes the sums of fused layers those of the whole graph.
        needs_weights: As for `Findings`.

    Attributes:
        depth: Of the hops that the step made.
    """

    def __init__(self, module: nn.Module, is_rescaled: bool, needs_weights: bool = False) -> None:
        super().__init__()
        self._is_rescaled = is_rescaled
        self._layers = [layer for layer in module.modules() if isinstance(layer, MessagePassing | Aggregation)]
        self._called: set[nn.Module] = set()
        self._inside: list[nn.Module] = []  # the layers that are running
        self._paused = 0
        self._findings = findings = Findings(needs_weights)
        self.depth = Depth(findings)
        self._axes = Axes(module, findings)
        self._pooling = Pooling(findings, self._axes, self._here)
        self._degrees = Degrees(findings, is_rescaled, self._here, self._pooling.doubt)
        self._outside = Outside(findings, self._axes, self._degrees, self._pooling)
        self._outside.know(module.buffers())
        self._outside.know(value for layer in module.modules() for value in vars(layer).values())

    @property
    def cause(self) -> Cause | None:
        """After the step, the layer or line that sums, if any."""
        return self._findings.cause

    def run(self, step: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Call `step`, whose arguments hold the batch."""
        with self.installed((args, kwargs)):
            out = step(*args, **kwargs)
        self.finish(out)
        return out

    def finish(self, out: object) -> None:
        """Judge what the step returned, and what it left unused."""
        returned = tensors_among([out])
        self._outside.admit(returned)
        self._degrees.finish(returned)
        self._pooling.judge(returned)
        for layer in self._layers:  # One that this step left out may run in the next.
            is_idle = isinstance(layer, MessagePassing) and layer not in self._called
            if is_idle and not self._is_rescaled and sums.verdict(layer) is Verdict.SUMS:
                self._findings.blame(Cause(type(layer).__name__))
        self._findings.forget()

    def mark_edges(self, tensor: Tensor) -> None:
        """For a form of the batch's edges that was made without torch's functions."""
        self._degrees.mark_edges(tensor)

    def converted(self, matrix: Tensor, convert: Callable[[], ShardedAdjacency]) -> ShardedAdjacency:
        """Run what gives a sparse matrix another form."""
        with self._pause():
            out = convert()
            self._findings.copy([matrix, matrix], [out, out.entries])
            self._degrees.mark_used([matrix])
            self._degrees.mark_edges(out)
        return out

    def fused(self, lower: Callable[[LayerCall], object], call: LayerCall) -> object:
        """Run a lowering that sums, averages or takes extremes on a rank's own block, where no call shows it."""
        layer = call.layer
        with self._pause() as is_hidden:
            out = lower(call)
            if out is None or is_hidden:
                return out
            factors = [call.arguments.get("x")]
            if catalogue.sends_rows(layer):
                factors.append(call.arguments.get(catalogue.weight_argument(layer) or ""))
            is_plain = catalogue.sums_plainly(layer) and not self._is_rescaled
            self._step_over(layer, tensors_among(call.arguments.values()), out)
            self._degrees.pass_through(factors, out, is_plain and not _is_steady(layer), type(layer).__name__)
            self.depth.follow(flattened(factors), flattened([out]), 1)
        return out

    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self._pause() as is_hidden:
            out = func(*args, **kwargs)
            if not is_hidden:
                self._note(Call.of(func, args, kwargs, out))
        return out

    @contextmanager
    def installed(self, arguments: object) -> Iterator[None]:
        """For a step whose `arguments` hold the batch."""
        global current
        apply_to_collection(arguments, (BaseData, Tensor), self._mark_batch, allow_frozen=True)
        with ExitStack() as undo:
            for layer in self._layers:
                undo.callback(layer.register_forward_pre_hook(_before_layer).remove)
                undo.callback(layer.register_forward_hook(_after_layer, with_kwargs=True, always_call=True).remove)
            undo.enter_context(Scripts(self._findings, self._note, self._pause).installed())
            undo.enter_context(redirected([global_add_pool], _adding_pool))
            undo.enter_context(redirected(metric_functions.entry_points(), metric_functions.as_no_model))
            if "torch._dynamo" in sys.modules:  # Compiled code would hide its calls.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(self)
            current = self
            try:
                yield
            finally:
                current = None

    @contextmanager
    def _pause(self) -> Iterator[bool]:
        """Gives whether it was paused already."""
        self._paused += 1
        try:
            yield self._paused > 1
        finally:
            self._paused -= 1

    def _note(self, call: Call) -> None:
        self._outside.admit(call.tensors)
        has_edges = self._degrees.has_edges(call.values)
        self._findings.follow(call.tensors, call.results)
        self._axes.follow(call)
        self._pooling.follow(call, has_edges, self._degrees.has_graph(call.values))
        self._degrees.follow(call)
        self._outside.follow(call)
        for result in call.results:
            if self._degrees.has_edges([result]):
                self._axes.add_edges(result)
        is_hop = has_edges and _MAY_HOP.search(call.name) is not None and any(each.ndim > 1 for each in call.results)
        self.depth.follow(call.values, call.results, int(is_hop))
        if not has_edges and call.name in ("sum", "scatter_add") and _adding_pool.is_open:
            self._blame_pooling(call.tensors)

    def _enter_layer(self, layer: nn.Module) -> None:
        self._called.add(layer)
        self._inside.append(layer)
        self._paused += _is_steady(layer)

    def _leave_layer(self, layer: nn.Module, arguments: Sequence[object], out: object) -> None:
        if not self._inside or self._inside[-1] is not layer:  # An earlier hook has raised.
            return
        self._inside.pop()
        self._paused -= _is_steady(layer)
        with self._pause() as is_hidden:
            if is_hidden:
                return
            tensors = tensors_among(arguments)
            if _is_steady(layer):
                self._step_over(layer, tensors, out)
                self._degrees.mark_used(tensors)
                self._degrees.pass_through(_scaling(layer, arguments), out, False, type(layer).__name__)
            is_over_edges = self._degrees.has_edges(tensors)
            hops = catalogue.hops(layer) if isinstance(layer, MessagePassing) else int(is_over_edges)
            self.depth.follow(tensors, flattened([out]), hops)
            if isinstance(layer, SumAggregation) and not (self._inside or is_over_edges):
                self._blame_pooling(tensors)

    def _step_over(self, layer: nn.Module, tensors: Sequence[Tensor], out: object) -> None:
        """For a layer whose inside was not followed."""
        results = tensors_among([out])
        self._outside.admit(tensors)
        self._outside.know(results)
        self._findings.follow([*tensors, *layer.parameters()], results)
        self._pooling.judge(tensors, results)

    def _blame_pooling(self, tensors: Sequence[Tensor]) -> None:
        """Unlike a sum that is written by hand, PyG's pooling is never a loss."""
        if self._findings.matter(tensors):
            self._findings.blame(Cause(f"the pooling at {callsite().portable}", grows_with_batch=True))

    def _here(self) -> str:
        layer = next((layer for layer in reversed(self._inside) if isinstance(layer, MessagePassing)), None)
        return f"the code at {callsite().portable}" if layer is None else type(layer).__name__

    def _mark_batch(self, batch: BaseData | Tensor) -> None:
        if isinstance(batch, Tensor):
            self._outside.know([batch])
            if batch.ndim == 2 and len(batch) == 2 and not batch.is_floating_point():
                self.mark_edges(batch)
            return
        self._outside.know(value for store in batch.stores for value in store.to_dict().values())
        self._axes.add_nodes([store.num_nodes or 0 for store in batch.node_stores])
        for edges in edges_of(batch):
            self.mark_edges(edges.as_tensor() if isinstance(edges, EdgeIndex) else edges)
            self._axes.add_edges(edges)


def edges_of(batch: BaseData) -> list[Tensor]:
    """Its lists of edges and its sparse matrices."""
    return tensors_of_edges([store[name] for store in batch.stores for name in filter(_ADJACENCY.search, store.keys())])


def tensors_of_edges(values: Sequence[object]) -> list[Tensor]:
    """The tensors among them, and the rows and columns of each `SparseTensor`."""
    ends = [end for value in values if isinstance(value, SparseTensor) for end in value.coo()[:2]]
    return [value for value in (*values, *ends) if isinstance(value, Tensor)]


def _before_layer(layer: nn.Module, args: Sequence[object]) -> None:
    """The hooks are plain functions, so that a step may copy or pickle the module."""
    if current is not None:
        current._enter_layer(layer)


def _after_layer(layer: nn.Module, args: Sequence[object], kwargs: Mapping[str, object], out: object = None) -> None:
    if current is not None:
        current._leave_layer(layer, [*args, *kwargs.values()], out)


def _is_steady(layer: nn.Module) -> bool:
    """Whether its result is known to scale as its input does, so that its inside need not be followed."""
    return sums.verdict(layer) is Verdict.STEADY


def _scaling(layer: nn.Module, arguments: Sequence[object]) -> list[object]:
    """Those that a steady layer's result scales with. One that divides by degrees cancels its edges' weights."""
    if not (isinstance(layer, MessagePassing) and catalogue.reads_degrees(layer)):
        return list(arguments)
    return [value for value in arguments if not (isinstance(value, Tensor) and _may_be_weights(value))]


def _may_be_weights(tensor: Tensor) -> bool:
    return tensor.ndim == 1 or tensor.layout != torch.strided
