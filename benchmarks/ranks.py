"""Fresh ranks of one thread each, connected by Gloo and set up as torchrun would."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from benchmarks.hosts import enter
from benchmarks.measure import describe_process


def run(
    count: int, function: Callable[..., Any], arguments: dict[str, Any], hosts: Sequence[int], device: str
) -> list[tuple[Any, str]]:
    """Each rank's `function(**arguments)`, with the description of its process."""
    # The imports take longer than most measurements, so ranks are forked from a process that has done only those.
    context: Any = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    context.set_forkserver_preload(["lightning_scalegnn"])
    processes, results = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                ours, theirs = context.Pipe()
                place = rank, count, folder, hosts[rank] if hosts else None
                process = context.Process(target=_serve, args=(*place, function, arguments, theirs))
                process.start()
                processes[ours] = process
                theirs.close()
            while waiting := [pipe for pipe in processes if pipe not in results]:
                results |= {pipe: pipe.recv() for pipe in wait(waiting)}
        except EOFError:
            raise SystemExit(f"A rank failed in {function.__module__}, with {arguments}.") from None
        finally:
            for process in processes.values():
                process.kill()
                process.join()
    return [results[pipe] for pipe in processes]


def _serve(
    rank: int,
    count: int,
    folder: str,
    host: int | None,
    function: Callable[..., Any],
    arguments: dict[str, Any],
    pipe: Connection,
) -> None:
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    if host:
        enter(host)
    if count > 1:
        os.environ.update(TORCHELASTIC_RUN_ID="benchmarks", GROUP_RANK="0", RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
    pipe.send((function(**arguments), describe_process()))
    pipe.poll(None)  # Leaving now would close connections that other ranks still read from.
