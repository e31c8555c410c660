"""Checks of the Triton kernels through the public functions. As a script, it runs some under the interpreter."""

import itertools
import sys
import warnings

import torch
from attention_cases import assert_attention_matches
from pass_cases import EVERY_STAGE, OPERANDS, assert_pass_matches, random_operands
from sparse_cases import to_dense

from scalegnn_kernels import ACTIVATIONS, Csr, cut, cut_block, dropout, fused, jit, product, row_pass, spmm
from scalegnn_kernels.attention import function
from scalegnn_kernels.gpu import guard

GUARDS = [product._multiply_in_triton, fused._triton_forward, fused._triton_backward, cut._cut_in_triton]
GUARDS += [function._triton_forward, function._triton_backward]


def graph_with_hubs(device):
    """Rows that are exactly a chunk, span a border without filling one, and fill several with entries left over."""
    lengths = torch.tensor([0, 512, 5, 600, 0, 0, 2100, 1, 0])
    indptr = torch.cat([lengths[:1], lengths.cumsum(0)])
    return Csr(indptr, torch.randint(12, (int(indptr[-1]),), dtype=torch.int32), 12).to(device)


def check_product(device, cases=((torch.float32, 130, True), (torch.bfloat16, 5, False), (torch.float16, 1, True))):
    for dtype, width, weighted in cases:
        matrix = graph_with_hubs(device)
        matrix = matrix.with_values(torch.randn(matrix.nnz, device=device) if weighted else None)
        dense = torch.randn(width, 12, device=device).to(dtype).t().requires_grad_()
        out = spmm(matrix, dense)
        grad = torch.randn_like(out)
        expected = to_dense(matrix) @ dense.double(), to_dense(matrix).t() @ grad.double()
        for got, exact in zip((out, *torch.autograd.grad(out, dense, grad)), expected, strict=True):
            assert got.dtype == dtype
            torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-3)


def check_pass(device):
    for activation, norm in zip(ACTIVATIONS, itertools.cycle(["layer", "rms", None])):
        assert_pass_matches(random_operands((35, 47), device=device), norm=norm, activation=activation, p=0.3)
    for dtype in (torch.bfloat16, torch.float16):
        assert_pass_matches(random_operands((9, 20), dtype=dtype, device=device), **EVERY_STAGE)
    for shape in ((0, 4), (3, 1), (2, 1433)):
        assert_pass_matches(random_operands(shape, ("weight",), device=device), norm="rms")
    assert_pass_matches(random_operands((9, 20), ("bias",), device=device))


def check_dropout_bits(device):
    x, keys = torch.randn(20, 77), torch.randint(-(2**63), 2**63 - 1, (20,))
    for seed, p in enumerate((0.3, 0.5, 0.9, 1.0)):
        assert torch.equal(
            row_pass(x.to(device), p=p, seed=seed, keys=keys.to(device)).cpu(), dropout(x, p, seed, keys)
        )


def check_cut(device):
    graph = graph_with_hubs(device)
    for rows, cols in (([1, 2, 4, 6, 8], [0, 3, 4, 11]), ([0, 4], [1]), ([], [1]), ([3], [])):
        rows, cols = (torch.tensor(ids, dtype=torch.int64) for ids in (rows, cols))
        block, entries = cut_block(graph, rows, cols, with_entries=True)
        chosen = torch.isin(graph.row_indices().cpu(), rows) & torch.isin(graph.indices.cpu(), cols)
        assert torch.equal(entries.cpu(), chosen.nonzero()[:, 0])
        assert torch.equal(to_dense(block).cpu(), to_dense(graph).cpu()[rows][:, cols])
        assert torch.equal(cut_block(graph, rows, cols)[0].indices, block.indices)


def check_attention(device):
    matrix = graph_with_hubs(device).take_rows(torch.tensor([0, 2, 6, 7], device=device))
    assert_attention_matches(matrix, "dot", 3, 5, depth=2, p=0.3, with_scores=True)
    assert_attention_matches(matrix, "gatv2", 2, 4, dtype=torch.bfloat16)


def sweep(device):
    # The interpreter takes minutes over a hub with wide heads. The last case has two groups of heads.
    for form, heads, channels, depth in (("gat", 3, 5, 2), ("gatv2", 1, 20, 1), ("dot", 2, 70, 0)):
        matrix = graph_with_hubs(device).take_rows(torch.tensor([1, 2, 4], device=device))
        assert_attention_matches(matrix, form, heads, channels, depth=depth, p=0.1 * depth)
    check_product(device, itertools.product(guard.DTYPES, (1, 16, 47, 256), (False, True)))
    for norm, activation, names in itertools.product([None, "layer", "rms"], [None, *ACTIVATIONS], [(), OPERANDS]):
        assert_pass_matches(random_operands((70, 100), names, device=device), norm=norm, activation=activation, p=0.3)
    # More tiles than backward has programs.
    assert_pass_matches(random_operands((1100, 600), device=device), norm="rms", activation="tanh")


CHECKS = [check_product, check_pass, check_dropout_bits, check_cut, check_attention]

if __name__ == "__main__":
    jit.NUMBA_DEVICES.clear()
    guard.TRITON_DEVICES.add("cpu")
    warnings.filterwarnings("error", "The Triton kernel")
    torch.manual_seed(0)
    for name in sys.argv[1:]:
        globals()[name]("cpu")
    print(*(kernel.name for kernel in GUARDS if kernel.checked))
