"""A module's own collectives. The journal notes them, and torch's default group must not count a replica twice."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_scalegnn.comm import CollectiveError, process_groups
from lightning_scalegnn.comm.journal import DEFAULT_GROUP, JOURNAL, USERS_GROUP, Stream
from lightning_scalegnn.strategy import sums_in_source
from lightning_scalegnn.utils.callsite import callsite

_STREAM = Stream(DEFAULT_GROUP, DEFAULT_GROUP)
# The methods of a process group, under their names in each version of torch.
_METHODS = {
    "all-reduce": "allreduce allreduce_coalesced",
    "reduce": "reduce",
    "reduce-scatter": "reduce_scatter reduce_scatter_single _reduce_scatter_base",
    "all-gather": "allgather allgather_coalesced all_gather_single _allgather_base",
    "gather": "gather",
    "all-to-all": "alltoall alltoall_base all_to_all_single",
    "scatter": "scatter",
    "broadcast": "broadcast",
    "barrier": "barrier",
}
# These give the same result however often a value is repeated.
_UNCOUNTING_CALLS = ("broadcast", "barrier")
_UNCOUNTING_REDUCTIONS = ("AVG", "MAX", "MIN", "BAND", "BOR")
_BY_REPLICA = {
    "trainer": '`self.trainer.strategy.reduce(tensor, reduce_op="sum")` or `self.all_gather(tensor)`',
    "fabric": '`fabric.all_reduce(tensor, reduce_op="sum")` or `fabric.all_gather(tensor)`',
}


class _Guard(NamedTuple):
    replica_size: Callable[[], int]
    owner: str


_guards: list[_Guard] = []  # The last is the current run's.
_watched_classes: set[type] = set()


@contextmanager
def guarded(replica_size: Callable[[], int], owner: str = "trainer") -> Iterator[None]:
    """Refuse what would count a replica once for each of its ranks."""
    _guards.append(_Guard(replica_size, owner))
    try:
        yield
    finally:
        _guards.pop()


def watch() -> None:
    """Users import torch's functions by name, so the place to see them all is the group itself."""
    group_class: type = type(dist.group.WORLD)
    if group_class in _watched_classes:
        return
    _watched_classes.add(group_class)
    for what, names in _METHODS.items():
        for name in filter(vars(group_class).__contains__, names.split()):
            setattr(group_class, name, _watched(getattr(group_class, name), what))


def _watched(method: Callable[..., Any], what: str) -> Callable[..., Any]:
    def call(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        if process_groups.is_ours(group):
            return method(group, *args, **kwargs)
        options = kwargs.get("opts", args[-1] if args else None)
        if group is dist.group.WORLD:
            _refuse_counting(what, options)
            stream = _STREAM
        else:
            stream = Stream(process_groups.names().get(group, ""), USERS_GROUP)
        if not stream.group or JOURNAL.is_waiting or threading.current_thread() is not threading.main_thread():
            return method(group, *args, **kwargs)  # part of another collective, or outside the rank's order
        JOURNAL.enter(stream, what, callsite())
        if getattr(options, "asyncOp", True):
            return method(group, *args, **kwargs)
        return _finished(lambda: method(group, *args, **kwargs), stream, what)

    return call


def _finished(start: Callable[[], Any], stream: Stream, what: str) -> Any:
    JOURNAL.wait_for(stream)
    JOURNAL.is_waiting = True
    try:
        if (work := start()) is not None:
            work.wait()
        return work
    except RuntimeError as error:
        if JOURNAL.verdict is None:
            raise
        raise CollectiveError(f"The {what} at {callsite()} did not finish. {JOURNAL.verdict}") from error
    finally:
        JOURNAL.is_waiting = False


def _refuse_counting(what: str, options: Any) -> None:
    if not _guards or what in _UNCOUNTING_CALLS or (size := _guards[-1].replica_size()) == 1:
        return
    if hasattr(options, "reduceOp") and options.reduceOp.op.name in _UNCOUNTING_REDUCTIONS:
        return
    if what == "all-reduce" and sums_in_source.is_a_mean(callsite()):
        return
    owner = _guards[-1].owner
    raise RuntimeError(
        f"The {what} at {callsite()} runs over torch's default group. But {size} of its ranks share each batch here "
        f"and hold the same values, so each value would count {size} times, while `{owner}.world_size` counts it "
        f"once. Use {_BY_REPLICA[owner]}, which count "
        "replicas. If you do mean every process, pass a group of your own from `torch.distributed.new_group()`."
    )
