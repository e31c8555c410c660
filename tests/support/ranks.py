"""Real ranks for tests. They start once, set up as torchrun would, and then run many cases."""

import atexit
import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle

from support import ROOT, thresholds

# The fork server looks for what it preloads only on this path.
os.environ["PYTHONPATH"] = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT / "tests")])
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # A thread that spins would take a core from another rank.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.warm"])
_pools = {}


class RankError(AssertionError):
    pass


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _serve(rank, world_size, port, pipe):
    import torch

    torch.set_num_threads(thresholds.THREADS if thresholds.IS_ON else 1)
    os.environ["OMP_NUM_THREADS"] = "1"
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
    if world_size > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="tests", GROUP_RANK="0")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
        torch.distributed.init_process_group("gloo")
    while True:
        try:
            function, args, kwargs = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            pipe.send_bytes(cloudpickle.dumps((True, function(*args, **kwargs))))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, f"rank {rank}: {traceback.format_exc()}")))


def _start(world_size):
    pool, port = {}, free_port()
    for rank in range(world_size):
        ours, theirs = _context.Pipe()
        pool[ours] = _context.Process(target=_serve, args=(rank, world_size, port, theirs))
        pool[ours].start()
        theirs.close()
    return pool


def stop(world_size):
    """End the ranks, after a case that leaves them unusable."""
    for process in _pools.pop(world_size, {}).values():
        process.kill()
        process.join()


def _signal(world_size, number):
    for process in _pools[world_size].values():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def run(world_size, function, /, *args, seconds=240, **kwargs):
    """Each rank's `function(*args, **kwargs)`. Closures and lambdas work."""
    if world_size not in _pools:
        _pools[world_size] = _start(world_size)
        atexit.register(stop, world_size)  # Registered last, it runs before multiprocessing waits for them.
    _signal(world_size, signal.SIGCONT)
    pipes, results = list(_pools[world_size]), {}
    deadline = time.monotonic() + seconds
    try:
        for pipe in pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                raise RankError(f"no answer in {seconds} s")
            for pipe in ready:
                succeeded, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                if not succeeded:
                    raise RankError(results[pipe])
    except BaseException:
        stop(world_size)
        raise
    # Each Gloo group has a thread that polls. Those of all idle ranks together would take a whole core.
    _signal(world_size, signal.SIGSTOP)
    return [results[pipe] for pipe in pipes]
