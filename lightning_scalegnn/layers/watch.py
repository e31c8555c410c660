"""Watches one real step, on sharded or ordinary tensors, for a sum over edges that nothing normalises."""

import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex
from torch_geometric.data.data import BaseData
from torch_geometric.nn import MessagePassing, global_add_pool
from torch_geometric.nn.aggr import Aggregation, SumAggregation

from lightning_scalegnn.layers import catalogue, sums
from lightning_scalegnn.layers.call import LayerCall
from lightning_scalegnn.layers.sums import Verdict
from lightning_scalegnn.layers.watching import powers
from lightning_scalegnn.layers.watching.depth import Depth
from lightning_scalegnn.layers.watching.powers import Operand
from lightning_scalegnn.tensor import ShardedAdjacency
from lightning_scalegnn.utils.callsite import callsite

_ADJACENCY = re.compile("edge_index|adj")
_MAY_SUM = re.compile(r"scatter|index_add|index_put|index_reduce|segment|spmm|sparse_mm|bincount")
_MAY_HOP = re.compile(rf"{_MAY_SUM.pattern}|matmul|mm$|^forward$")
_SCRIPTS = (torch._C.ScriptFunction, torch._C.ScriptMethod)

current: "Watch | None" = None  # while a step is watched


@dataclass(eq=False)
class _Mark:
    """What is known of a tensor. One without a mark has the power 0."""

    power: float | None = 0.0
    is_edges: bool = False
    origin: str = ""  # the sum that its power comes from
    is_used: bool = False


class Watch(TorchFunctionMode):
    """It follows each tensor's power of the degree (see `powers`), and changes no value.

    Args:
        is_rescaled: Whether `rescale` makes the sums of fused layers those of the whole graph.

    Attributes:
        culprit: After the step, the layer or line that sums, if any.
        depth: Of the hops that it made.
    """

    def __init__(self, module: nn.Module, is_rescaled: bool) -> None:
        super().__init__()
        self.culprit: str | None = None
        self.depth = Depth()
        self._calls: list[MessagePassing] = []
        self._are_edges_outside = False  # of torch, as in NumPy
        self._is_rescaled = is_rescaled
        self._layers = [layer for layer in module.modules() if isinstance(layer, MessagePassing | Aggregation)]
        self._marks = WeakIdKeyDictionary()
        self._dependent: list[_Mark] = []  # all with a power other than 0
        self._inside: list[nn.Module] = []  # the layers that are running
        self._paused = 0

    def run(self, step: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Call `step`, whose arguments hold the batch."""
        with self.installed((args, kwargs)):
            out = step(*args, **kwargs)
        self.finish(out)
        return out

    def finish(self, out: object) -> None:
        """Judge what the step returned, and what it left unused."""
        returned = [self._marks.get(value) for value in flattened([out]) if isinstance(value, Tensor)]
        for mark in self._dependent:
            if mark in returned or not mark.is_used:
                self._blame(mark.origin)
        for layer in self._layers:  # One that this step left out may run in the next.
            is_idle = isinstance(layer, MessagePassing) and layer not in self._calls
            if is_idle and not self._is_rescaled and sums.verdict(layer) is Verdict.SUMS:
                self._blame(type(layer).__name__)

    def mark_edges(self, tensor: Tensor) -> None:
        """For a form of the batch's edges that was made without torch's functions."""
        mark = self._marks.get(tensor) or _Mark()
        self._set(tensor, _Mark(mark.power, True, mark.origin, is_used=True))

    def fused(self, lower: Callable[[LayerCall], object], call: LayerCall) -> object:
        """Run a lowering that sums, averages or takes extremes on a rank's own block, where no call shows it."""
        layer = call.layer
        with self._pause():
            out = lower(call)
        if out is not None and not self._paused:
            factors = [call.arguments.get("x")]
            if catalogue.sends_rows(layer):
                factors.append(call.arguments.get(catalogue.weight_argument(layer) or ""))
            is_plain = catalogue.sums_plainly(layer) and not self._is_rescaled
            self._pass_through(factors, out, is_plain and not _is_steady(layer), type(layer).__name__)
            self.depth.follow(flattened(factors), flattened([out]), 1)
        return out

    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self._pause():
            out = func(*args, **kwargs)
        if not self._paused:
            self._note(func, args, kwargs, out)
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
            for script_class in _SCRIPTS:
                undo.callback(setattr, script_class, "__call__", script_class.__call__)
                script_class.__call__ = self._watching_script(script_class.__call__)  # type: ignore[method-assign]
            if "torch._dynamo" in sys.modules:  # Compiled code would hide its calls.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(self)
            current = self
            try:
                yield
            finally:
                current = None

    def _watching_script(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """TorchScript's interpreter calls no Python."""

        def watched(script: Any, /, *args: object, **kwargs: object) -> Any:
            with self._pause():
                out = call(script, *args, **kwargs)
            if not self._paused:
                self._note(script, args, kwargs, out)
            return out

        return watched

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    def _enter_layer(self, layer: nn.Module, arguments: Sequence[object]) -> None:
        if isinstance(layer, MessagePassing):
            self._calls.append(layer)
        if isinstance(layer, MessagePassing) and self._are_edges_outside:  # They may have come back.
            for argument in arguments:
                if isinstance(argument, Tensor):
                    self._mark_batch(argument)
        self._inside.append(layer)
        self._paused += _is_steady(layer)

    def _leave_layer(self, layer: nn.Module, arguments: Sequence[object], out: object) -> None:
        if not self._inside or self._inside[-1] is not layer:  # An earlier hook has raised.
            return
        self._inside.pop()
        if _is_steady(layer):
            self._paused -= 1
            if not self._paused:
                for mark in self._marks_of(flattened(arguments)):
                    mark.is_used = True
                self._pass_through(_scaling(layer, arguments), out, False, type(layer).__name__)
        if self._paused:
            return
        values = flattened(arguments)
        is_over_edges = any(mark.is_edges for mark in self._marks_of(values))
        hops = catalogue.hops(layer) if isinstance(layer, MessagePassing) else int(is_over_edges)
        self.depth.follow(values, flattened([out]), hops)
        if isinstance(layer, SumAggregation) and not (self._inside or is_over_edges):
            self._blame(f"the pooling at {callsite().portable}")

    def _pass_through(self, factors: Sequence[object], out: object, sums: bool, name: str) -> None:
        """The result of a layer scales with each of `factors`, which may be a pair or a dict of tensors."""
        marks = []
        for factor in factors:
            dependent = [mark for mark in self._marks_of(flattened([factor])) if mark.power]
            marks += sorted(dependent, key=lambda mark: abs(mark.power or 0.0))[-1:]
        for mark in self._marks_of(flattened(factors)):
            mark.is_used = True
        power = sum(mark.power or 0.0 for mark in marks) + sums
        for tensor in flattened([out]):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                self._set(tensor, _Mark(power, False, name if sums or not marks else marks[0].origin))
                return

    def _note(self, func: Any, args: Sequence[object], kwargs: Mapping[str, object], out: object) -> None:
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        results = [value for value in flattened([args[0] if name == "setitem" else out]) if isinstance(value, Tensor)]
        if name in powers.BLANKS:
            return self._set_all(results, _Mark(None))
        values = flattened([*args, *(value for key, value in kwargs.items() if key != "out")])
        values = [value.as_tensor() if isinstance(value, EdgeIndex) else value for value in values]
        marks = self._marks_of(values)
        has_edges = any(mark.is_edges for mark in marks)
        is_hop = has_edges and _MAY_HOP.search(name) is not None and any(each.ndim > 1 for each in results)
        self.depth.follow(values, results, int(is_hop))
        if self._are_edges_outside and name in ("tensor", "as_tensor"):  # They may be coming back.
            self._mark_batch(results[0])
        if not has_edges and name in ("sum", "scatter_add") and _is_pooling():
            self._blame(f"the pooling at {callsite().portable}")
        if not marks or not (results or name in powers.READS):
            return None
        origin = next((mark.origin for mark in marks if mark.power), "")
        if not results:
            self._are_edges_outside |= has_edges and name in ("tolist", "numpy", "array")
            return self._blame(origin) if origin else None
        for mark in marks:
            mark.is_used = True
        operands = [self._operand(value) for value in values]
        try:
            power = self._power(func, name, operands, kwargs)
        except powers.Unresolved:
            return self._blame(origin)
        if power > max((mark.power or 0.0 for mark in marks), default=0.0) and (not origin or _MAY_SUM.search(name)):
            origin = self._here()
        is_blank = not power and len(marks) == 1 and marks[0].power is None and name in ("to", "view", "type_as")
        mark = _Mark(None if is_blank else power, False, origin or (self._here() if power else ""))
        for tensor in results:
            is_edges = (has_edges and _may_hold_edges(tensor, power)) or powers.tells_edges(name, operands, tensor)
            self._set(tensor, _Mark(power, True, mark.origin) if is_edges else mark)
        if has_edges and name == "unique" and kwargs.get("return_counts"):
            self._set(results[-1], _Mark(1.0, False, self._here(), is_used=True))
        return None

    def _power(self, func: Any, name: str, operands: Sequence[Operand], options: Mapping[str, object]) -> float:
        if (code := _foreign_code(func)) is not None:
            if any(each.is_edges for each in operands) and _MAY_SUM.search(code):  # In doubt, it sums.
                return sum(each.power or 0.0 for each in operands) + 1
            name = "unknown"
        power = powers.power_of(name, operands, options)
        if self._is_rescaled and name in ("matmul", "mm", "spmm", "sparse_mm"):  # `rescale` covers this product too.
            power = powers.power_of(name, [each._replace(is_edges=False) for each in operands], options)
        return round(power, 6)

    def _here(self) -> str:
        layer = next((layer for layer in reversed(self._inside) if isinstance(layer, MessagePassing)), None)
        return f"the code at {callsite().portable}" if layer is None else type(layer).__name__

    def _operand(self, value: object) -> Operand:
        if not isinstance(value, Tensor):
            return Operand(value)
        if (mark := self._marks.get(value)) is None:
            return Operand(value, 0.0 if value.ndim else None)
        return Operand(value, mark.power, mark.is_edges)

    def _marks_of(self, values: Sequence[object]) -> list[_Mark]:
        return [mark for value in values if isinstance(value, Tensor) and (mark := self._marks.get(value))]

    def _set_all(self, tensors: Sequence[Tensor], mark: _Mark) -> None:
        for tensor in tensors:
            self._set(tensor, mark)

    def _set(self, tensor: Tensor, mark: _Mark) -> None:
        if mark.power == 0 and not mark.is_edges:
            self._marks.pop(tensor, None)
            return
        self._marks[tensor] = mark
        if isinstance(tensor, EdgeIndex):
            self._marks[tensor.as_tensor()] = mark
        if mark.power:
            self._dependent.append(mark)
        if isinstance(tensor, ShardedAdjacency):  # The layers read these two directly.
            self._marks[tensor.edge_index] = _Mark(0.0, True)
            self._marks[tensor.entries] = _Mark(mark.power, False, mark.origin)

    def _mark_batch(self, batch: BaseData | Tensor) -> None:
        if isinstance(batch, Tensor):
            if batch.ndim == 2 and len(batch) == 2 and _may_hold_edges(batch, 0.0):
                self.mark_edges(batch)
            return
        for edges in edges_of(batch):
            self.mark_edges(edges.as_tensor() if isinstance(edges, EdgeIndex) else edges)

    def _blame(self, origin: str) -> None:
        self.culprit = self.culprit or origin


def edges_of(batch: BaseData) -> list[Tensor]:
    """Its lists of edges and its sparse matrices."""
    values = [store[name] for store in batch.stores for name in filter(_ADJACENCY.search, store.keys())]
    return [value for value in values if isinstance(value, Tensor)]


def _before_layer(layer: nn.Module, args: Sequence[object]) -> None:
    """The hooks are plain functions, so that a step may copy or pickle the module."""
    if current is not None:
        current._enter_layer(layer, args)


def _after_layer(layer: nn.Module, args: Sequence[object], kwargs: Mapping[str, object], out: object = None) -> None:
    if current is not None:
        current._leave_layer(layer, [*args, *kwargs.values()], out)


def flattened(values: Sequence[object]) -> list[object]:
    flat: list[object] = []
    for value in values:
        if isinstance(value, tuple | list | dict):
            flat += flattened(list(value.values()) if isinstance(value, dict) else value)
        else:
            flat.append(value)
    return flat


def _may_hold_edges(tensor: Tensor, power: float) -> bool:
    if tensor.layout != torch.strided:
        return tensor.ndim > 1
    return not power and tensor.dtype in (torch.int32, torch.int64)


def _is_steady(layer: nn.Module) -> bool:
    """Whether its result is known to scale as its input does, so that its inside need not be followed."""
    return sums.verdict(layer) is Verdict.STEADY


def _scaling(layer: nn.Module, arguments: Sequence[object]) -> list[object]:
    """Those that a steady layer's result scales with. One that divides by degrees cancels its edges' weights."""
    if not (isinstance(layer, MessagePassing) and catalogue.reads_degrees(layer)):
        return list(arguments)
    return [value for value in arguments if not (isinstance(value, Tensor) and value.ndim == 1)]


def _is_pooling() -> bool:
    """Whether `global_add_pool` is running. Its result grows with the batch, as a sum over edges does."""
    return any(frame.f_code is global_add_pool.__code__ for frame, _ in traceback.walk_stack(None))


def _foreign_code(func: Any) -> str | None:
    """The text that tells what a script or another library's operator does, and `None` for torch's functions."""
    if isinstance(func, _SCRIPTS):
        return str(func.inlined_graph)  # type: ignore[union-attr]
    library = getattr(func, "__module__", None) or ""
    if library.startswith("torch._ops.") and library != "torch._ops.aten":
        return "" if re.search("mean|max|min", func.__name__) else "scatter"
    return None
