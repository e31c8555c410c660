"""The mean of the parameters' gradients over ranks, in buckets that can travel during backward."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm.grid import World
from lightning_scalegnn.comm.group import Group, sum_dtype
from lightning_scalegnn.comm.ledger import require_in_step

# A model is cut into about this many buckets, within these sizes in bytes.
_BUCKETS, MIN_BUCKET, _MAX_BUCKET = 8, 1 << 18, 25 << 20


class _State(IntEnum):
    """Of a gradient on one rank. The highest over the ranks decides."""

    UNUSED = 0
    DENSE = 1
    CHANGED = 2  # since its bucket left, as a nested backward can do
    SPARSE = 3


class _Bucket:
    """Starts the all-reduce of a copy of the gradients. A missing or sparse one counts as zeros."""

    def __init__(self, parameters: Sequence[Tensor], group: Group) -> None:
        self._parameters = parameters
        grads = [torch.zeros_like(p) if p.grad is None or p.grad.is_sparse else p.grad for p in parameters]
        flat = torch.cat([grad.detach().reshape(-1) for grad in grads])
        self._flat = flat.to(sum_dtype(flat.dtype)).div_(group.size)
        self._wait = group.start_all_reduce(self._flat)

    def means(self) -> dict[int, Tensor]:
        self._wait()
        pieces = self._flat.split([parameter.numel() for parameter in self._parameters])
        return {id(p): piece.view_as(p) for p, piece in zip(self._parameters, pieces, strict=True)}


def _in_buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Last parameters first, since that is the order in which backward usually finishes them."""
    limit = min(max(sum(p.nbytes for p in parameters) // _BUCKETS, MIN_BUCKET), _MAX_BUCKET)
    buckets: list[list[Tensor]] = []
    size, kind = 0, None
    for parameter in reversed(parameters):
        if size >= limit or (parameter.dtype, parameter.device) != kind:
            buckets.append([])
            size, kind = 0, (parameter.dtype, parameter.device)
        buckets[-1].append(parameter)
        size += parameter.nbytes
    return buckets


class _Mean:
    """One averaging. The buckets of `expected` leave in a fixed order, each once its gradients are `ready`."""

    def __init__(self, expected: Sequence[Tensor], group: Group) -> None:
        self._group, self._waiting = group, _in_buckets(expected)
        self._sent: list[_Bucket] = []
        self._ready: set[int] = set()
        self._changed: set[int] = set()

    def ready(self, parameter: Tensor) -> None:
        (self._changed if id(parameter) in self._ready else self._ready).add(id(parameter))
        while self._waiting and all(id(p) in self._ready for p in self._waiting[0]):
            self._sent.append(_Bucket(self._waiting.pop(0), self._group))

    @torch.no_grad()
    def finish(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Store the means, and return the parameters that have a dense one."""
        self._sent += [_Bucket(bucket, self._group) for bucket in self._waiting]
        states = self._highest_states(parameters)
        means = {key: mean for bucket in self._sent for key, mean in bucket.means().items()}
        pairs = list(zip(parameters, states, strict=True))
        late = [p for p, state in pairs if state == _State.CHANGED or (state == _State.DENSE and id(p) not in means)]
        for bucket in [_Bucket(bucket, self._group) for bucket in _in_buckets(late)]:
            means |= bucket.means()
        for parameter, state in pairs:
            if state == _State.SPARSE:
                parameter.grad = _sparse_mean(parameter, self._group)
        dense = [parameter for parameter, state in pairs if state in (_State.DENSE, _State.CHANGED)]
        grads = [torch.empty_like(parameter) if parameter.grad is None else parameter.grad for parameter in dense]
        if dense:
            torch._foreach_copy_(grads, [means[id(parameter)] for parameter in dense])
        for parameter, grad in zip(dense, grads, strict=True):
            parameter.grad = grad
        return dense

    def _highest_states(self, parameters: Sequence[Tensor]) -> list[int]:
        """The step's digest travels with them, so that ranks which are out of step raise before the optimizer runs."""
        group = self._group
        ledger, marks = group.ledger, np.array(group.ledger.marks, np.uint32).tobytes()
        table = group.all_gather_ints(np.frombuffer(bytearray(marks + bytes(map(self._state, parameters))), np.uint8))
        size = len(ledger.replica.intersection(group.members)) if ledger.replica else group.size
        ledger.generators_differ |= require_in_step(table[:, : len(marks)].copy().view(np.uint32), size)
        return table[:, len(marks) :].max(0).tolist()

    def _state(self, parameter: Tensor) -> _State:
        if parameter.grad is None:
            return _State.UNUSED
        if parameter.grad.is_sparse:
            return _State.SPARSE
        return _State.CHANGED if id(parameter) in self._changed else _State.DENSE


def average_gradients(parameters: Sequence[Tensor], group: Group) -> None:
    """Replace each gradient with its mean over `group`. A parameter that no rank used keeps `grad=None`."""
    if group.size > 1:
        _Mean([], group).finish(parameters)


@contextmanager
def deferred_mean(parameters: Sequence[Tensor], world: World) -> Iterator[None]:
    """Around a backward pass: one mean covers the grid, the replicas, and loss terms on the weights alone.

    With `overlap`, the parameters that had a gradient last time are expected again, and leave as they finish. That
    moment differs between replicas if one skips a layer. All ranks must launch collectives in one order, so the buckets
    wait for the end if backward has any other collective between the replicas, such as a table's or a synced norm's.
    """
    if world.size == 1:
        yield
        return
    leave_early = world.run.overlap and not world.ledger.links_replicas
    expected = [p for p in parameters if id(p) in world.run.last_averaged] if leave_early else []
    mean = _Mean(expected, world.gradients)
    # A hook must see the finished sum.
    unhooked = [p for p in parameters if not (p._backward_hooks or p._post_accumulate_grad_hooks)]
    with ExitStack() as undo:
        for parameter in expected:
            undo.enter_context(parameter.register_post_accumulate_grad_hook(mean.ready))
        undo.callback(partial(setattr, world.run, "deferred_parameters", frozenset()))
        world.run.deferred_parameters = frozenset(map(id, unhooked))
        yield
    world.run.last_averaged = {id(parameter): parameter for parameter in mean.finish(parameters)}


def _sparse_mean(parameter: Tensor, group: Group) -> Tensor:
    if parameter.grad is None:
        rows, values = parameter.new_empty(0, dtype=torch.long), parameter[:0]
    else:
        grad = parameter.grad.coalesce() if parameter.grad.is_sparse else parameter.grad.to_sparse(1)
        rows, values = grad.indices()[0], grad.values()
    counts = group.all_gather_int(len(rows))
    rows, values = group.all_gather(rows, counts), group.all_gather(values, counts)
    return torch.sparse_coo_tensor(rows[None], values / group.size, parameter.shape, check_invariants=False).coalesce()
