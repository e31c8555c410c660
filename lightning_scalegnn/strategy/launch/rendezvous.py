"""Connects the ranks."""

import atexit
import os
import socket
import time
import uuid
from datetime import timedelta

import lightning.fabric.utilities.rank_zero
import lightning_fabric.utilities.rank_zero
import lightning_utilities.core.rank_zero
import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from torch.distributed.constants import default_pg_timeout

from lightning_scalegnn.comm import process_groups
from lightning_scalegnn.comm.mpi import process_group as mpi

BACKENDS = ("gloo", "nccl", "mpi")
DEVICE_TYPES = {"nccl": ["cuda"], "mpi": mpi.DEVICE_TYPES}
_LOOPBACK = "127.0.0.1"
_agreed: list[int] = []  # the number of this attempt, once the ranks have met


def announce_rank(rank: int) -> None:
    """Tell both Lightning packages whether `rank_zero_only` functions run here."""
    for package in (lightning_utilities.core, lightning.fabric.utilities, lightning_fabric.utilities):
        package.rank_zero.rank_zero_only.rank = rank


def join_process_group(
    environment: ClusterEnvironment,
    device: torch.device,
    backend: str | None,
    timeout: timedelta | None,
    is_one_host: bool,
) -> str | None:
    """Returns the back end for this package's groups. A group that is there already need not have all of it."""
    is_foreign = device.type not in dist.Backend.backend_capability["gloo"]  # Whether Gloo carries it must be tried.
    if backend is None and dist.is_initialized() and dist.get_backend() == "gloo":
        backend = "gloo"  # as whoever made that group chose
    uses_nccl = backend in (None, "nccl") and device.type in DEVICE_TYPES["nccl"]
    # Counts and flags stay on the host, so a device's back end gets Gloo beside it.
    ours = f"cpu:gloo,{device.type}:{'nccl' if uses_nccl else 'gloo'}" if uses_nccl or is_foreign else "gloo"
    if uses_nccl:
        # Without it, one order of launches does not keep several communicators from waiting for each other.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if not dist.is_initialized() and backend == "mpi":
        mpi.start(timeout)
    elif not dist.is_initialized():
        dist.init_process_group(
            ours,
            store=_meeting_place(environment, timeout or default_pg_timeout, is_one_host),
            rank=environment.global_rank(),
            world_size=environment.world_size(),
            timeout=timeout,
            device_id=process_groups.device_id(ours, device),
        )
        if uses_nccl:
            atexit.register(process_groups.destroy_at_exit)
    if (dist.get_world_size(), dist.get_rank()) != (environment.world_size(), environment.global_rank()):
        fix = "Use the same `devices` for every Trainer of a script"
        if backend == "mpi":
            fix = "Start the script with `mpiexec`"
        raise RuntimeError(
            f"This process already belongs to a group of {dist.get_world_size()} ranks, as rank {dist.get_rank()}, but "
            f"the Trainer has {environment.world_size()} and calls it rank {environment.global_rank()}. {fix}."
        )
    if is_foreign and not process_groups.has_aborted():
        try:
            dist.all_reduce(torch.zeros(1, device=device))
        except RuntimeError as error:
            raise ValueError(f'Ranks cannot send from {device}. Pass `devices=1` or `accelerator="cpu"`.') from error
    return None if dist.get_backend() in (mpi.NAME, "mpi") else ours


def _meeting_place(environment: ClusterEnvironment, timeout: timedelta, is_one_host: bool) -> dist.Store:
    """The store through which ranks find each other. A job on one host listens on loopback alone."""
    address, port = environment.main_address, environment.main_port
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves, listener = environment.global_rank() == 0 and not is_torchruns, None
    if is_one_host:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, next((name for _, name in socket.if_nameindex() if name == "lo0"), "lo"))
        address = address if is_torchruns else _LOOPBACK
        listener = socket.create_server((_LOOPBACK, port), backlog=socket.SOMAXCONN).detach() if serves else None
    store = dist.TCPStore(address, port, None, serves, timeout, wait_for_workers=False, master_listen_fd=listener)
    if not is_torchruns:
        return store
    # torchrun's store outlives a restart, with the addresses of the ranks that died.
    _agreed[:] = [_number_attempt(store, environment.global_rank(), environment.world_size(), timeout)]
    return dist.PrefixStore(f"attempt {attempt()}", store)


def attempt() -> int:
    """How often torchrun has restarted this job."""
    return next(iter(_agreed), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))


def _number_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> int:
    """Each host's torchrun counts only its own failures. So rank 0 counts, and answers each rank's fresh question."""
    if rank > 0:
        store.set(f"question/{rank}", question := uuid.uuid4().hex)
        number = int(store.get(f"answer/{question}"))
        store.add(f"answered/{number}", 1)
        return number
    store.compare_set("attempts", "", str(attempt()))  # A new store starts from this host's count.
    number, deadline = store.add("attempts", 1) - 1, time.monotonic() + timeout.total_seconds()
    while store.add(f"answered/{number}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Not all {size} ranks connected within {timeout}.")
        # A question from an earlier attempt gets an answer that no rank reads.
        for asked in store.multi_get([f"question/{other}" for other in range(1, size)]):
            store.set(f"answer/{asked.decode()}", str(number))
        time.sleep(0.05)
    return number
