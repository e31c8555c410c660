"""The gather tier: an operation without a rule runs on whole tensors, so it is exact but not shared."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_scalegnn.comm import Tier
from lightning_scalegnn.lazy import saving_for_writes
from lightning_scalegnn.tensor import mirror
from lightning_scalegnn.tensor.mirrored import mark_views
from lightning_scalegnn.tensor.redistribute import gather_rows, share
from lightning_scalegnn.tensor.sharded import FALLBACKS, ShardedTensor, TorchFunction, in_order_of, writes_in_place
from lightning_scalegnn.utils.brackets import metric_result
from lightning_scalegnn.utils.callsite import callsite, line_behind_package
from lightning_scalegnn.utils.memory import memory_of


class GatherWarning(UserWarning):
    """An operation ran on a whole tensor on every rank."""


class GatherError(RuntimeError):
    """The same, under `strict=True`."""


class _State(threading.local):
    remark = ""


_STATE = _State()


@contextmanager
def explained(remark: str) -> Iterator[None]:
    """Add a sentence to the message of a gather, where the user's line does not show its cause."""
    outer = _STATE.remark
    _STATE.remark = remark
    try:
        yield
    finally:
        _STATE.remark = outer


def report_gather(operation: str, tensor: ShardedTensor) -> None:
    """Warn, once for each line and on one rank; or raise under `strict=True`."""
    # A metric that ranks or sorts all scores needs them in one place, on any strategy.
    if metric_result.is_open:
        return
    site, run = callsite(), tensor.rows.grid.run
    message = (
        f"`{operation}` at {site} has no sharded form for these arguments, so every rank gathers the whole "
        f"tensor of shape {list(tensor.shape)}. {_STATE.remark}"
    ).rstrip()
    if (caller := line_behind_package()) is not None:
        message += f" Your code reaches that line from {caller}."
    if run.strict:
        raise GatherError(f"{message} Rewrite that line row by row, or pass `strict=False` to allow it.")
    is_new = all(site != earlier for earlier, _ in run.gathers)
    run.gathers.setdefault((site, operation), list(tensor.shape))
    run.tiers_taken.add(Tier.GATHER)
    if is_new and tensor.rows.grid.world.rank == 0:
        message += " The result is exact, but this costs time and memory."
        warnings.warn_explicit(message, GatherWarning, site.filename, site.lineno)


def operation_name(func: TorchFunction) -> str:
    name = getattr(func, "__name__", None) or getattr(func, "name", str(func))  # TorchScript has only the second.
    return getattr(getattr(func, "__self__", None), "__name__", name) if name == "__get__" else str(name)


def gather_tier(func: TorchFunction, *args: object, **kwargs: object) -> Any:
    sharded = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ShardedTensor)]
    if not sharded:
        raise TypeError(f"`{operation_name(func)}` got a sharded tensor inside an object that cannot be opened.")
    largest = max(sharded, key=lambda tensor: tensor.shape.numel())
    if largest.rows.length > 1:
        report_gather(operation_name(func), largest)
    return on_whole_tensors(func, *args, **kwargs)


def on_whole_tensors(func: TorchFunction, *args: object, **kwargs: object) -> Any:
    """Run `func` on gathered copies. Writes to them, now or later through a view, reach the shards."""
    copies: dict[int, tuple[ShardedTensor, Tensor, mirror.Mirror]] = {}

    def copy_of(tensor: ShardedTensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = (tensor, *mirrored_whole(tensor))
        return copies[id(tensor)][1]

    args, kwargs = tree_map_only(ShardedTensor, copy_of, (args, kwargs))
    # After a write, the mirror writes to the copy once more.
    saving = saving_for_writes() if writes_in_place(func, kwargs) else nullcontext()
    with writable(args[0] if args else None), saving:
        result = func(*args, **kwargs)
    name = operation_name(func)
    if name.startswith("_fused_") and name.endswith("_"):  # torch's fused optimizers write without counting it.
        torch.autograd.graph.increment_version([copy for _, copy, _ in copies.values()])
    for tensor, copy, link in copies.values():
        if copy.shape != tensor.shape:
            raise RuntimeError(
                f"`{name}` changes the shape of a sharded tensor in place, which is not supported. "
                "Use its out-of-place form."
            )
        if link.update():
            mirror.update(tensor.mirrors)
        if any(leaf is copy for leaf in tree_leaves(result)):
            result = tree_map_only(Tensor, partial(_swapped, copy, tensor), result)
        if mark_views(result, memory_of(copy), tensor.mirrors):
            mirror.add(tensor.mirrors, link)
    return result


def _swapped(copy: Tensor, tensor: ShardedTensor, leaf: Tensor) -> Tensor:
    return tensor if leaf is copy else leaf


def mirrored_whole(tensor: ShardedTensor, kind: type[mirror.Mirror] = mirror.Mirror) -> tuple[Tensor, mirror.Mirror]:
    local, rows, dim = tensor.to_local(), tensor.rows, tensor.row_dim
    read = partial(gather_rows, rows=rows, dim=dim)
    copy = in_order_of(tensor.twin(), read(local)) if tensor.is_permuted else read(local)
    return copy, kind(local, copy, read, lambda local, copy: local.copy_(share(copy, rows, dim)), rows.group)


def writable(tensor: object) -> AbstractContextManager[None]:
    """Rules run outside inference mode, where an ordinary tensor that was made inside it is read-only."""
    if isinstance(tensor, Tensor) and tensor.is_inference():
        return torch.inference_mode()
    return torch.set_grad_enabled(torch.is_grad_enabled())


FALLBACKS["gather"] = gather_tier
