"""Lets torch's elementwise optimizers step each rank's own rows of a table.

An optimizer holds the whole `TableWeight`, and its state is sharded tensors, so any norm of either is the whole one.
The rank's rows take their place only while code runs that is known to treat each element by itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_scalegnn.embedding.rows import TableLayout
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.lazy import before_write
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.utils.patching import replaced

_ELEMENTWISE = {
    *(optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, optim.SparseAdam),
}


def is_elementwise(optimizer: Optimizer) -> bool:
    """A subclass may have changed any part of the step."""
    return type(optimizer) in _ELEMENTWISE


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def own_rows_stepped(optimizers: Sequence[Optimizer], scaler: Any) -> Iterator[None]:
    """For the length of a run. It serves any elementwise optimizer's `step`, such as one inside a wrapper.

    Args:
        optimizers: The run's.
        scaler: The precision plugin's gradient scaler, or `None`.
    """
    steps = _Steps()
    with ExitStack() as undo:
        undo.callback(steps.close)
        undo.enter_context(register_optimizer_step_pre_hook(steps.before))
        for optimizer in filter(is_elementwise, optimizers):
            undo.enter_context(replaced(optimizer, "zero_grad", _zeroing(optimizer)))
        if scaler is not None:
            undo.enter_context(replaced(scaler, "_unscale_grads_", _unscaling(scaler._unscale_grads_)))
        yield


def _zeroing(optimizer: Optimizer) -> Callable[..., None]:
    zero_grad = optimizer.zero_grad

    def on_own_rows(set_to_none: bool = True) -> None:
        with _own_parameters(optimizer):
            zero_grad(set_to_none)

    return on_own_rows


def _unscaling(unscale: Callable[..., object]) -> Callable[..., object]:
    def on_own_rows(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        with _own_parameters(optimizer):
            return unscale(optimizer, *args, **kwargs)

    return on_own_rows


class _Steps:
    """A step calls its closure first, and the user's hooks run in that. So the rows come in when it returns."""

    def __init__(self) -> None:
        self._update = ExitStack()  # open while an optimizer updates
        self._hooks = ExitStack()
        self._hooked: set[Optimizer] = set()

    def before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._update.close()  # An earlier update may have raised.
        if not is_elementwise(optimizer) or not _tables_of(optimizer):
            return None
        self._hook(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")

        def then_own_rows() -> object:
            loss = None if closure is None else closure()
            for weight in _tables_of(optimizer):
                self._update.enter_context(_own_state(optimizer, weight))
            self._update.enter_context(_own_parameters(optimizer))
            return loss

        return (optimizer,), kwargs | {"closure": then_own_rows}

    def close(self) -> None:
        self._update.close()
        self._hooks.close()

    def _hook(self, optimizer: Optimizer) -> None:
        if optimizer not in self._hooked:
            self._hooked.add(optimizer)
            handle = self._hooks.enter_context(optimizer.register_step_post_hook(lambda *_: self._update.close()))
            hooks: Any = optimizer._optimizer_step_post_hooks
            hooks.move_to_end(handle.id, last=False)  # before any of the user's


def _tables_of(optimizer: Optimizer) -> list[TableWeight]:
    """Each once, although an optimizer may list a tied one twice."""
    return list({id(p): p for p in parameters_of(optimizer) if isinstance(p, TableWeight)}.values())


@contextmanager
def _own_parameters(optimizer: Optimizer) -> Iterator[None]:
    lists = [group["params"] for group in optimizer.param_groups]
    places = [(held, index, p) for held in lists for index, p in enumerate(held) if isinstance(p, TableWeight)]
    for held, index, weight in places:
        held[index] = weight.table.local
    try:
        yield
    finally:
        for held, index, weight in places:
            held[index] = weight


@contextmanager
def _own_state(optimizer: Optimizer, weight: TableWeight) -> Iterator[None]:
    """The state is that of the rank's rows, which are about to be written to."""
    table, state = weight.table, optimizer.state.pop(weight, {})
    table.forget_rows()
    before_write(table.local)
    earlier = {name: value for name, value in state.items() if getattr(value, "shape", None) == weight.shape}
    own = {name: _own_rows(value, table.rows) for name, value in earlier.items()}
    state.update(own)
    optimizer.state[table.local] = state
    try:
        yield
    finally:
        del optimizer.state[table.local]
        for name, value in state.items():
            if getattr(value, "shape", None) == table.local.shape:
                is_current = name in own and _wraps(earlier[name], value)
                state[name] = earlier[name] if is_current else _sharded(value, table.rows)
        if state:
            optimizer.state[weight] = state
    table.update_views()


class _Dense:
    """Computes the dense form of sparse state, which is SGD's momentum, if anything reads it."""

    def __init__(self, sparse: Tensor) -> None:
        self.sparse = sparse

    def __call__(self) -> Tensor:
        return self.sparse.to_dense()


def _sharded(local: Tensor, rows: TableLayout) -> ShardedTensor:
    if not local.is_sparse:
        return ShardedTensor(local, rows)
    return ShardedTensor.deferred(_Dense(local), rows, 0, (rows.length, *local.shape[1:]), local.dtype, local.device)


def _wraps(value: Tensor, local: Tensor) -> bool:
    return isinstance(value, ShardedTensor) and not local.is_sparse and value.to_local() is local


def _own_rows(value: Tensor, rows: TableLayout) -> Tensor:
    """The user may have put any tensor of the table's shape there."""
    if isinstance(value, ShardedTensor) and isinstance(value.pending, _Dense):
        return value.pending.sparse
    with torch.no_grad():
        local = share(value, rows, 0)
    before_write(local)
    return local
