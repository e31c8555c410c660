"""Sharded batches without a Trainer, and the comparison of a function on them with plain PyG."""

import math
import random
import tempfile
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from unittest import mock

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.batch.ordinary import ordinary_batch
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.comm.context import RunContext
from lightning_scalegnn.comm.grid import Grid, GridShape, World
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.layers.addons import lower_addons
from lightning_scalegnn.ops import edgewise
from lightning_scalegnn.ops.chunked.memory import CHUNK_BYTES
from lightning_scalegnn.paging.offloader import FileOffloader
from lightning_scalegnn.sampling.local_batch import GridRank
from lightning_scalegnn.sampling.sample import Sample
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.session.patches import patch_autograd, patch_metric_results
from support import graphs, ranks


class CopyingOffloader(FileOffloader):
    """As on a GPU, a chunk is a copy, so a write that is not stored is lost."""

    def load(self, view):
        return view.clone() if self.is_slow(view) else view


class LargestTensor(TorchDispatchMode):
    floats = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        for tensor in tree_leaves(out):
            if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_floating_point():
                self.floats = max(self.floats, tensor.untyped_storage().nbytes() // tensor.itemsize)
        return out


def make_grid(axes, budget=None, offloader=FileOffloader, device="cpu", **options):
    patch_autograd()
    patch_metric_results()
    lower_addons()
    world = World(torch.device(device), timedelta(seconds=60), distributed=math.prod(axes) > 1)
    world.start_run(RunContext(**options))
    return Grid(world, GridShape(*axes), budget and offloader(budget, tempfile.gettempdir()))


@contextmanager
def small_chunks(cpu=4096, keeps=False, **sizes):
    """The tests' graphs then have several chunks of edges on a rank, or on some ranks.

    Unless it `keeps`, they also count as too large to keep a program's tensors for forces.
    """
    with mock.patch.dict(CHUNK_BYTES, cpu=cpu, **sizes), mock.patch.object(edgewise, "_KEPT_SHARE", float(keeps)):
        yield


def sharded_batch(sample, grid):
    sample = sample if isinstance(sample, Sample) else graphs.sample_of(sample)
    return ShardedBatch(sample.local_batch(GridRank.of(grid)), grid).data()


def plain_batch(sample):
    return ordinary_batch(sample.local_batch(GridRank()))


def on_ranks(axes, function, *args, **options):
    """Each rank's `function(grid, *args)`. `options` are those of the run."""
    return ranks.run(math.prod(axes), lambda: function(make_grid(axes, **options), *args))


def _values_and_gradients(function, module, batch, differentiate):
    torch.manual_seed(1)
    random.seed(1)
    inputs = [batch[name].requires_grad_() for name in differentiate]
    outputs = tree_leaves(made_whole(function(module, batch)))
    inputs += [] if module is None else [p for p in module.parameters() if p.requires_grad]
    generator = torch.Generator().manual_seed(2)
    terms = [
        (out * torch.randn(out.shape, generator=generator).to(out.device)).nan_to_num(0, 0, 0).sum()
        for out in outputs
        if isinstance(out, torch.Tensor) and out.requires_grad
    ]
    gradients = torch.autograd.grad(sum(terms), inputs, allow_unused=True) if terms else ()
    buffers = [] if module is None else list(module.buffers())
    return {"values": outputs, "gradients": made_whole(list(gradients)), "buffers": buffers}


def compare(grid, sample, function, build=None, differentiate=("x",), tolerance=2e-4, chunks=None):
    """Check `function(module, batch)` against plain PyG, values and gradients. Returns the gathered shapes."""
    plain, module = (build and (torch.manual_seed(0), build().to(grid.device))[1] for _ in range(2))
    expected = _values_and_gradients(function, plain, plain_batch(sample).to(grid.device), differentiate)
    grid.run.gathers.clear()
    grid.memo.next_batch()
    with adapted(module or torch.nn.Module()), small_chunks(**chunks or {}):
        got = _values_and_gradients(function, module, sharded_batch(sample, grid), differentiate)
    for kind, items in expected.items():
        assert len(got[kind]) == len(items)
        for mine, theirs in zip(got[kind], items, strict=True):
            is_float = isinstance(theirs, torch.Tensor) and theirs.is_floating_point() and theirs.numel()
            # Rounding is relative to a tensor's largest terms, not to each element.
            scale = max(1.0, float(theirs.detach().nan_to_num(0, 0, 0).abs().max())) if is_float else 1.0
            assert_close(mine, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    return {operation: shape for (_, operation), shape in grid.run.gathers.items()}


class Cases(dict):
    """Named cases, each of which runs by itself when it is first asked for. The ranks and their grids are reused."""

    def __init__(self, cases, check):
        super().__init__(cases)
        self._check, self.result = check, cache(self._result)

    def _result(self, name, axes, *args, **options):
        """What `check(grid, case, *args)` returned on rank 0."""
        return ranks.run(math.prod(axes), _run_case, self._check, self[name], axes, args, options)[0]


_kept_grid = cache(make_grid)


def _run_case(check, case, axes, args, options):
    with warnings.catch_warnings(action="ignore"):
        return check(_kept_grid(axes, **options), case, *args)
