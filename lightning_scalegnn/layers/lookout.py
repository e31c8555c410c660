"""Finds the model of a batch that was handed out without a Trainer, and watches its first call on that batch."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch_geometric.data.data import BaseData
from torch_geometric.nn import MessagePassing

from lightning_scalegnn.layers import sums, watch
from lightning_scalegnn.layers.watch import Watch, edges_of, tensors_of_edges
from lightning_scalegnn.layers.watching.calls import flattened
from lightning_scalegnn.layers.watching.findings import Cause


class Lookout:
    """Its hooks are on all modules, for as long as one of its batches lives.

    Args:
        refusal: From the layer or line that sums over neighbours to the error for it.
    """

    def __init__(self, refusal: Callable[[Cause], Exception]) -> None:
        self._refusal = refusal
        self._batches: weakref.WeakValueDictionary[int, BaseData] = weakref.WeakValueDictionary()
        self._cleared: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._running: tuple[nn.Module, Watch] | None = None
        self._undo = ExitStack()

    def __reduce__(self) -> tuple[object, ...]:
        return Lookout, (self._refusal,)

    def follow(self, batch: BaseData) -> None:
        self._batches[id(batch)] = batch
        weakref.finalize(batch, register_module_forward_pre_hook(self._before).remove)
        weakref.finalize(batch, register_module_forward_hook(self._after, always_call=True).remove)

    def _before(self, module: nn.Module, args: Sequence[object]) -> None:
        if torch.compiler.is_compiling() or watch.current is not None or module in self._cleared:
            return
        batch = self._batch_among(args)
        if batch is None:
            return
        if isinstance(module, MessagePassing):  # Its caller may yet divide, so a step of it alone tells nothing.
            if sums.verdict(module) is sums.Verdict.SUMS:
                raise self._refusal(Cause(type(module).__name__))
            return
        step = Watch(module, is_rescaled=False)
        self._undo.enter_context(step.installed(batch))
        self._running = module, step

    def _after(self, module: nn.Module, _: object, out: object) -> None:
        if torch.compiler.is_compiling() or self._running is None or self._running[0] is not module:
            return
        step = self._running[1]
        self._running = None
        self._undo.close()
        if out is None:  # as after an error, which is to be raised
            return
        step.finish(out)
        if step.cause is not None:
            raise self._refusal(step.cause)
        self._cleared.add(module)

    def _batch_among(self, args: Sequence[object]) -> BaseData | None:
        """The one that is an argument, or whose edges are."""
        given = set(map(id, [*flattened(args), *tensors_of_edges(flattened(args))]))
        return next(
            (batch for batch in self._batches.values() if given & set(map(id, [batch, *edges_of(batch)]))), None
        )
