"""An operator with no chunked form exceeds the budget, and says so. Its numbers are still torch's."""

import pytest
from torch import nn

from support import graphs
from support.graphs import FEATURES
from support.shards import CopyingOffloader, compare, make_grid
from support.thresholds import lowered

CALLS = {
    "a convolution": (lambda: nn.Conv1d(1, 2, 3), lambda m, b: m(b.x[:, None] * 1)),
    "a group norm": (lambda: nn.GroupNorm(1, FEATURES), lambda m, b: m(b.x * 1)),
    "in place, through a view": (None, lambda _, b: [h := b.x * 1, h[:, 1:].cumsum_(1)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_exact(name):
    build, call = CALLS[name]
    with lowered(), pytest.warns(UserWarning, match="cannot run in chunks"):
        compare(make_grid((1, 1, 1), 2000, CopyingOffloader), graphs.sample_of(graphs.directed()), call, build)
