"""A sum into `torch.zeros` is sharded where the tensor can be swapped, and right where it cannot."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from lightning_scalegnn.tensor import ShardedTensor, blanks, whole
from support import graphs
from support.shards import make_grid, plain_batch, sharded_batch


def summed(batch):
    sources, targets = batch.edge_index
    return torch.zeros(batch.x.shape).index_add_(0, targets, batch.x[sources])


@pytest.mark.parametrize("is_profiled", [False, True])
def test_a_profiler_that_records_shapes_changes_no_sum(is_profiled):
    sample = graphs.sample_of(graphs.directed())
    grid = make_grid((1, 1, 1))
    batch = sharded_batch(sample, grid)
    blanks.start_adopting(grid.run)
    with torch.profiler.profile(record_shapes=True) if is_profiled else nullcontext():
        out = summed(batch)
    assert is_profiled or isinstance(out, ShardedTensor)
    assert_close(whole(out) if isinstance(out, ShardedTensor) else out, summed(plain_batch(sample)))
