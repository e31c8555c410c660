"""torch's process groups. Each holds sockets or device memory for good, so all Trainers of a process share them."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_scalegnn.comm.journal import DEFAULT_GROUP, JOURNAL, Stream
from lightning_scalegnn.utils.callsite import callsite

_groups: dict[tuple[Hashable, ...], dist.ProcessGroup] = {}
_aborted: set[dist.ProcessGroup] = set()
_aborting = threading.Lock()
_MAKING = Stream(DEFAULT_GROUP, "world")


def backend_of(handle: dist.ProcessGroup, device_type: str) -> str | None:
    """The back end that carries this group's tensors on such a device."""
    backend = str(dist.get_backend(handle))
    return dict(pair.split(":") for pair in backend.split(",")).get(device_type) if ":" in backend else backend


def device_id(backend: str | None, device: torch.device) -> torch.device | None:
    """The device to bind a new group to. From torch 2.15 on, NCCL would otherwise guess it from the rank.

    Earlier versions take it from the first tensor. Once bound, they would hang in making a Gloo group of some ranks.
    """
    return device if "nccl" in (backend or "") and torch.__version__ >= "2.15" else None


def process_group(
    teams: np.ndarray, backend: str | None, timeout: timedelta | None, device: torch.device, thread: str = ""
) -> dist.ProcessGroup:
    """The one group of this rank's row of `teams`, which is a partition of all ranks. Collective over all of them.

    Args:
        thread: Names a background thread. Its collectives have no place in the step's order, so it gets a group of its
            own, for host tensors alone.
    """
    teams = np.array(sorted(np.sort(teams).tolist()))
    if thread and backend is not None:
        backend, device = "gloo", torch.device("cpu")
    key = (dist.group.WORLD, thread, backend, teams.shape, teams.tobytes(), timeout)
    if key not in _groups:
        if not any(world is dist.group.WORLD for world, *_ in _groups):
            JOURNAL.clear()  # A new default group numbers its groups anew.
        JOURNAL.enter(_MAKING, "start of a process group", callsite())
        JOURNAL.wait_for(_MAKING)
        for team in teams.tolist():
            handle = dist.new_group(team, timeout, backend, group_desc="scalegnn", device_id=device_id(backend, device))
            if dist.get_rank() in team:
                _groups[key] = handle
        if not thread:
            JOURNAL.groups.append(_groups[key].group_name)
        if device.type != "cpu" and not thread:  # NCCL needs all members in a first call; exchanges skip idle ones.
            dist.all_reduce(torch.zeros(1, device=device), group=_groups[key])
    return _groups[key]


def abort_device_work(device: torch.device) -> None:
    """End the collectives that a device waits in, which leaves garbage in their results. Any thread may call it."""
    with _aborting:
        handles = [handle for handle in list(_groups.values()) if handle not in _aborted and _has_own(handle, device)]
        _aborted.update(handles)
        nccl = [handle for handle in handles if backend_of(handle, device.type) == "nccl"]
        with _all_at_once(nccl[0], device) if nccl else nullcontext():
            for handle in handles:
                handle.abort()


@contextmanager
def _all_at_once(handle: Any, device: torch.device) -> Iterator[None]:
    """One by one, NCCL's aborts could wait for each other. This is how torch's own abort brackets them."""
    backend = handle._get_backend(device)
    if hasattr(backend, "_group_start"):
        backend._group_start()
        yield
        backend._group_end()
    else:  # the back end that torch 2.15 made the default
        handle._start_coalescing(device)
        yield
        handle._end_coalescing(device)


def _has_own(handle: dist.ProcessGroup, device: torch.device) -> bool:
    return f"{device.type}:" in str(dist.get_backend(handle))


def has_aborted() -> bool:
    return bool(_aborted)


def destroy_at_exit() -> None:
    """That waits for the device and for the other ranks, so after a fault it is left to the system."""
    if dist.is_initialized() and not _aborted:
        dist.destroy_process_group()


def close_all() -> None:
    """Wake the ranks that wait for this one, even if this process lives on. The next run makes new groups."""
    handles = open_handles()
    _groups.clear()
    JOURNAL.clear()
    for handle in handles:
        disconnect(handle)


def is_ours(handle: dist.ProcessGroup) -> bool:
    return handle in _groups.values()


def names() -> dict[Any, str]:
    """Of all groups that this rank is a member of. Each has the same name on all its members."""
    return dict(dist.distributed_c10d._world.pg_names)


def open_handles() -> list[Any]:
    return list(_groups.values())


def disconnect(handle: Any) -> None:
    """Fail this rank's waits in a group, and those of its peers. Any thread may call it."""
    # Gloo has no call for this, but closes all of a group's connections when a receive times out.
    for peer in set(range(handle.size())) - {handle.rank()}:
        with suppress(RuntimeError):
            handle.recv([torch.zeros(1, device="cpu")], peer, 2).wait(timedelta(milliseconds=1))
