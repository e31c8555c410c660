"""Ranks that have the simulated device, which the process that runs the tests must never import.

A process has one fork server, and that of `ranks` has imported Triton already. So a relay process starts another.
"""

import atexit
import multiprocessing
import os
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

import cloudpickle

from support import ranks


def run(world_size, function, /, *args, seconds=900, triton=True):
    """As `ranks.run`. A Triton kernel that falls back is an error, since the fallback would hide its fault.

    Without `triton`, the host runs each kernel's torch form, which is far quicker and is not counted.
    """
    pipe = _relay()
    pipe.send((world_size, cloudpickle.dumps((function, args, triton)), seconds))
    answer = pipe.recv()
    if isinstance(answer, ranks.RankError):
        raise answer
    return [cloudpickle.loads(result) for result in answer]


@cache
def _relay():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs,)).start()
    theirs.close()
    atexit.register(ours.close)  # Registered last, it runs before multiprocessing waits for the relay.
    return ours


def _serve(pipe):
    """Calls and results pass as bytes, so that this process need not import torch."""
    multiprocessing.set_forkserver_preload(["support.strict_backend", "support.warm"])
    sizes = set()
    try:
        while True:
            world_size, call, seconds = pipe.recv()
            sizes.add(world_size)
            try:
                pipe.send(ranks.run(world_size, _call, call, seconds=seconds))
            except (ranks.RankError, EOFError) as error:
                pipe.send(ranks.RankError(str(error) or "a rank died"))
    except EOFError:
        pass
    finally:
        for world_size in sizes:
            ranks.stop(world_size)


def _call(call):
    _connect()
    function, args, triton = cloudpickle.loads(call)
    # A guard first checks its kernel on an example, which is slow to interpret. The kernels' tests run the whole ones.
    small = mock.patch.multiple("scalegnn_kernels.gpu.examples", ROW_LENGTHS=(0, 3, 1, 9, 0, 4, 2), COLUMNS=11)
    with small, nullcontext() if triton else without_triton(), warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "The Triton kernel")
        return cloudpickle.dumps(function(*args))


@contextmanager
def without_triton():
    from scalegnn_kernels import permutation

    with (
        mock.patch("scalegnn_kernels.gpu.guard.TRITON_DEVICES", set()),
        mock.patch.dict(vars(permutation.function._walk_in_triton), reference=_walk_in_numba),
    ):
        yield


def quick_permutations():
    """Every kernel but that one is Triton's."""
    from scalegnn_kernels import permutation

    return mock.patch.dict(vars(permutation.function._walk_in_triton), reference=_walk_in_numba, failed=True)


def _walk_in_numba(values, size, seed, inverse, start=None):
    """A small permutation walks hundreds of times, which is slow in torch and slower in the interpreter."""
    import numpy as np
    import torch

    from scalegnn_kernels import permutation

    if start is not None:
        values = torch.arange(start, start + len(values)) % size
    out, bits = torch.empty(len(values), dtype=torch.long), permutation.reference.count_bits(size)
    assert permutation.cpu.walk(values.contiguous().numpy(), out.numpy(), size, bits, np.uint64(seed), inverse, 0, 1)
    return out


@cache
def _connect():
    """The group that `ranks` has made carries only host tensors, so the strategy's own takes its place."""
    import torch.distributed as dist
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    from lightning_scalegnn.strategy.launch.rendezvous import join_process_group
    from support.simulated_device import DEVICE

    if dist.is_initialized():
        dist.broadcast_object_list(port := [ranks.free_port()])
        dist.barrier()
        dist.destroy_process_group()
        os.environ["MASTER_PORT"] = str(port[0])
        join_process_group(TorchElasticEnvironment(), DEVICE, None, None, is_one_host=True)
