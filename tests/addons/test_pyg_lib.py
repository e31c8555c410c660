"""The operators of `pyg-lib`, which has no build on PyPI. Stand-ins with its schemas take their place."""

import sys
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch_geometric
from torch_geometric import utils

from lightning_scalegnn.layers.addons import lower_addons
from support import graphs, simulated_ranks
from support.marks import long
from support.shards import compare, on_ranks
from support.simulated_cases import kept_grid

pytestmark = pytest.mark.skipif("pyg_lib" in sys.modules, reason="the stand-ins would clash with pyg-lib")


def segment_matmul(input, ptr, other):
    return torch.cat(
        [input[start:end] @ weight for (start, end), weight in zip(pairwise(ptr.tolist()), other, strict=True)]
    )


def softmax_csr(src, ptr, dim=0):
    return torch.cat([part.softmax(dim) for part in src.split(ptr.diff().tolist(), dim)], dim)


def radius(x, y, ptr_x=None, ptr_y=None, r=1.0, max_num_neighbors=32, num_workers=1, ignore_same_index=False):
    is_near = (y[:, None] - x).square().sum(2) < r * r
    if ptr_x is not None:
        is_near &= torch.repeat_interleave(ptr_y.diff())[:, None] == torch.repeat_interleave(ptr_x.diff())
    pairs = is_near.nonzero().t()
    return pairs[:, pairs[0] != pairs[1]] if ignore_same_index else pairs


def scatter_sum(src, index, dim=-1, out=None, dim_size=None):
    return utils.scatter(src, index, dim, dim_size) if out is None else out.index_add_(dim, index, src)


def grouped_matmul(inputs, others, biases=None):
    """The Python function."""
    products = torch.ops.pyg.grouped_matmul(inputs, others)
    return products if biases is None else list(map(torch.add, products, biases))


STAND_INS = {
    "segment_matmul(Tensor input, Tensor ptr, Tensor other) -> Tensor": segment_matmul,
    "grouped_matmul(Tensor[] input, Tensor[] other) -> Tensor[]": lambda input, other: list(
        map(torch.mm, input, other)
    ),
    "softmax_csr(Tensor src, Tensor ptr, int dim=0) -> Tensor": softmax_csr,
    "index_sort(Tensor indices, int? max=None) -> (Tensor, Tensor)": lambda indices, max=None: indices.sort(
        stable=True
    ),
    "scatter_sum(Tensor src, Tensor index, int dim=-1, Tensor? out=None, int? dim_size=None) -> Tensor": scatter_sum,
    "radius(Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None, float r=1.0, int max_num_neighbors=32, "
    "int num_workers=1, bool ignore_same_index=False) -> Tensor": radius,
}
# `p` has pointers into the nodes, and `w` a weight for each of its runs.
CALLS = """
ops.segment_matmul(x, p, w), ops.segment_matmul(x, p[[0, -1]], w[:1])
ops.grouped_matmul([x, x[e[0]]], list(w[:2])), grouped_matmul([x, 2 * x], list(w[:2]), list(w[:2, 0]))
ops.softmax_csr(x, p), ops.softmax_csr(x.t(), p, 1)
utils.softmax(x[:, 0], ptr=p)
ops.index_sort(e[0] - 9), ops.index_sort(e[1] * 10**15), utils.index_sort(e[0], 99), ops.index_sort(e[0, :0])
utils.sort_edge_index(e, x[e[0]], len(x), sort_by_row=False)
ops.scatter_sum(x[e[0]], e[1], 0), ops.scatter_sum(src=x[e[0]], index=e[1], dim=0, dim_size=len(x))
ops.radius(x, x, p, p, 4.0, 99, 1, True), ops.radius(x, x[:9], r=4.0, max_num_neighbors=99)
"""


def register():
    """Once in a process. PyG does not use them unless it is told that they are there."""
    if hasattr(torch.ops.pyg, "segment_matmul"):
        return
    library = torch.library.Library("pyg", "FRAGMENT")
    for schema, function in STAND_INS.items():
        library.impl(library.define(schema), function, "CompositeImplicitAutograd")
    torch.ops.pyg.stand_ins = library  # They last as long as it does.


def check(grid, call):
    register()
    functions = SimpleNamespace(
        softmax_csr=torch.ops.pyg.softmax_csr, index_sort=lambda inputs, max_value: torch.ops.pyg.index_sort(inputs)
    )
    library = SimpleNamespace(ops=functions)
    with mock.patch.dict(sys.modules, {"pyg_lib.ops": SimpleNamespace(grouped_matmul=grouped_matmul)}):
        lower_addons()

    def apply(module, batch):
        p = torch.tensor([0, 20, 20, len(batch.x)], device=grid.device)
        names = {"x": batch.x, "e": batch.edge_index, "w": module[0], "p": p}
        return eval(call, names | {"ops": torch.ops.pyg, "utils": utils, "grouped_matmul": grouped_matmul})

    with (
        mock.patch.multiple(torch_geometric.typing, WITH_SOFTMAX=True, WITH_INDEX_SORT=True),
        mock.patch("torch_geometric.utils._softmax.pyg_lib", library),
        mock.patch("torch_geometric.utils._index_sort.pyg_lib", library),
    ):
        sample = graphs.sample_of(graphs.directed())
        return compare(grid, sample, apply, lambda: torch.nn.ParameterList([torch.randn(3, graphs.FEATURES, 4)]))


@pytest.mark.parametrize("call", CALLS.strip().splitlines())
@pytest.mark.parametrize("run", [((3, 1, 1), None), *long(((1, 1, 1), None), ((1, 2, 1), 1 << 20))])
def test_an_operator_is_right_and_gathers_nothing(run, call):
    axes, budget = run
    assert not any(on_ranks(axes, check, call, budget=budget))


def test_an_operator_that_gathers_still_adds_to_its_out():
    call = "ops.scatter_sum(x[e[0]], e[1], dim=0, out=2 * x)"
    assert list(on_ranks((3, 1, 1), check, call)[0]) == ["scatter_sum"]


@pytest.mark.long
@pytest.mark.parametrize("call", [call for call in CALLS.strip().splitlines() if "utils.softmax" not in call])
def test_an_operator_on_the_simulated_device(call):
    """PyG calls `softmax_csr` only on the host."""
    assert simulated_ranks.run(2, lambda: check(kept_grid((2, 1, 1), None), call), triton=False) == [{}, {}]
