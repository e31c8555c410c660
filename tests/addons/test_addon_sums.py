"""The watch for sums tells an add-on's plain sum from its mean, on sharded and on ordinary tensors."""

import pytest
import torch

from lightning_scalegnn.layers.watch import Watch
from support import graphs
from support.cases.addons import names_of
from support.shards import on_ranks, plain_batch, sharded_batch

pytest.importorskip("torch_scatter")
pytest.importorskip("torch_sparse")

SUMS = """
u @ x
a.set_diag().t() @ x
utils.spmm(u.to_symmetric(), x)
x * u.sum(1)[:, None]
x * a.set_diag().sum(0)[:, None]
ts.scatter(x[e[0]], i, 0)
ts.segment_csr(x[u.coo()[1]], u.csr()[0])
ts.scatter_max(ts.scatter(x[e[0]], i, 0, dim_size=n)[e[0]], i, 0)[0]
"""
MEANS = """
u.matmul(x, "mean")
utils.spmm(a.set_diag(), x, "mean")
u.t().matmul(x, "max")
(lambda g: g * g.sum(1).pow(-0.5).view(-1, 1) * g.sum(1).pow(-0.5).view(1, -1))(u.set_diag()) @ x
(lambda g: g * g.sum(1).reciprocal().view(-1, 1))(a.set_diag()) @ x
ts.scatter_mean(x[e[0]], i, 0)
ts.scatter(ts.scatter_softmax(x[e[0]], i, 0) * x[e[0]], i, 0)
ts.segment_csr(x[u.coo()[1]], u.csr()[0], reduce="mean")
"""
VERDICTS = dict.fromkeys(SUMS.strip().splitlines(), True) | dict.fromkeys(MEANS.strip().splitlines(), False)


def sums(batch, call):
    linear = torch.nn.Linear(graphs.FEATURES, 4)

    def step(batch):
        names = names_of(None, batch, None)
        names["x"] = linear(batch.x)
        return eval(call, names).tanh().mean()

    watch = Watch(linear, is_rescaled=False)
    watch.run(step, batch)
    return watch.cause is not None


@pytest.mark.parametrize("call", VERDICTS)
def test_only_a_plain_sum_is_blamed(call):
    def check(grid):
        sample = graphs.sample_of(graphs.directed(), torch.arange(10, 60))
        return sums(plain_batch(sample), call), sums(sharded_batch(sample, grid), call)

    assert on_ranks((1, 1, 1), check) == [(VERDICTS[call],) * 2]
