"""Runs a function on CPU ranks forked from this process.

A fork pickles nothing and never runs the script again, so it suits notebooks and scripts without a main guard.
Whatever the function changes, it changes in a copy.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import lightning.fabric.connector
import lightning.pytorch
import pytorch_lightning
import torch
import torch.distributed as dist

from lightning_scalegnn.strategy.launch.rendezvous import announce_rank
from lightning_scalegnn.utils import device

T = TypeVar("T")


class RankError(RuntimeError):
    """The first failure among the ranks, with that rank's traceback in `details`."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


def on_ranks(world_size: int, function: Callable[[], T], seconds: float | None = None) -> list[T]:
    """What `function` returns on each rank. A Trainer made there finds the ranks as it would under torchrun.

    The ranks, and their temporary files, are gone when this returns or raises.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        raise RankError("Local ranks are forked, which this system cannot do. Use Linux, macOS or WSL.")
    if device.is_in_use():
        raise RankError("Local ranks are forked, which fails once a GPU is in use. Do this before using the GPU.")
    context = multiprocessing.get_context("fork")
    processes: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="scalegnn-", ignore_cleanup_errors=True) as folder:
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(function, rank, world_size, folder, theirs))
                process.start()
                processes[ours] = process
                theirs.close()
            return _collect(processes, seconds)
        finally:
            for child in processes.values():
                child.kill()
            for pipe, child in processes.items():
                child.join()
                pipe.close()


def _collect(processes: dict[Connection, BaseProcess], seconds: float | None) -> list[Any]:
    ranks = {pipe: rank for rank, pipe in enumerate(processes)}
    deadline = None if seconds is None else time.monotonic() + seconds
    results: dict[Connection, object] = {}
    while waiting := [pipe for pipe in ranks if pipe not in results]:
        ready: list[Any] = wait(waiting, None if deadline is None else max(0, deadline - time.monotonic()))
        if not ready:
            raise RankError(f"Ranks {[ranks[pipe] for pipe in waiting]} did not finish within {seconds:g} s.")
        for pipe in ready:
            try:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[pipe].join(5)
                raise RankError(f"Rank {ranks[pipe]} died with exit code {processes[pipe].exitcode}.") from None
            if failure:
                raise RankError(*failure)
    return [results[pipe] for pipe in ranks]


def _serve(function: Callable[[], object], rank: int, world_size: int, folder: str, pipe: Connection) -> None:
    torch.set_num_threads(1)  # The parent's OpenMP threads do not exist here, and waiting for them would hang.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends the ranks.
    orphaned = threading.Thread(target=_exit_with_parent, daemon=True)
    orphaned.start()
    try:
        _become_rank(rank, world_size, folder)
        # Not `pipe.send`, which would pass tensors in shared memory that ends with this process.
        answer = pickle.dumps((None, function()))
    except BaseException as error:
        answer = pickle.dumps(((f"Rank {rank} raised {type(error).__name__}: {error}", traceback.format_exc()), None))
    sys.stdout.flush()
    pipe.send_bytes(answer)
    orphaned.join()  # Leaving now would make the other ranks fail too, and hide the cause.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _become_rank(rank: int, world_size: int, folder: str) -> None:
    tempfile.tempdir = folder
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", TORCHELASTIC_RUN_ID="scalegnn")
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1")
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    if loopback := [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]:
        os.environ["GLOO_SOCKET_IFNAME"] = loopback[0]
    announce_rank(rank)
    for trainers in (lightning.pytorch.trainer, pytorch_lightning.trainer):
        # In a notebook, a Trainer would refuse ranks that it does not fork itself.
        trainers.connectors.accelerator_connector._IS_INTERACTIVE = False
    lightning.fabric.connector._IS_INTERACTIVE = False
    dist.GroupMember.WORLD = None  # A group of the parent's is forgotten: destroying it would wait for its threads.
    if world_size > 1:
        dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=world_size)
