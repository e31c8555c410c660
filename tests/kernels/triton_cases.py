"""Checks of the Triton kernels through the public functions. As a script, it runs some under the interpreter."""

import itertools
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import formula_cases
import sampler_cases
import torch
from attention_cases import assert_attention_matches
from gather_cases import check_gather
from pass_cases import EVERY_STAGE, OPERANDS, assert_pass_matches, random_operands
from sparse_cases import to_dense

from scalegnn_kernels import (
    ACTIVATIONS,
    Csr,
    column_moments,
    cut_block,
    dropout,
    formulas,
    fused,
    gather,
    jit,
    maxima,
    moments,
    normalising,
    permutation,
    permute,
    product,
    randomness,
    row_pass,
    spmm,
    uniform,
    walking,
)
from scalegnn_kernels.attention import function
from scalegnn_kernels.cut import cutter
from scalegnn_kernels.gpu import guard

GUARDS = [
    product.function._multiply_in_triton,
    fused.function._triton_forward,
    fused.function._triton_backward,
    cutter._split_in_triton,
    cutter._count_in_triton,
    cutter._write_in_triton,
    product.function._dots_in_triton,
    permutation.function._walk_in_triton,
    moments.function._moments_in_triton,
    normalising.function._degrees_in_triton,
    normalising.function._normalise_in_triton,
    normalising.function._shares_in_triton,
    randomness.function._uniform_in_triton,
    randomness.function._drop_in_triton,
    walking.function._step_in_triton,
    walking.function._wander_in_triton,
    function._triton_forward,
    function._triton_backward,
    *sampler_cases.GUARDS,
    maxima.function._maxima_in_triton,
    maxima.function._matched_in_triton,
    gather.function._gather_in_triton,
    formulas.function._evaluate_in_triton,
]


def run_script(name, *arguments, **environment):
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=1500)


def by_numba(function, *args):
    with mock.patch.object(jit, "NUMBA_DEVICES", {"cpu"}):
        return function(*args)


def graph_with_hubs(device, lengths=(0, 512, 5, 600, 0, 0, 2100, 1, 0)):
    """Rows that are whole chunks, shorter than one, and several with entries left over."""
    lengths = torch.tensor(lengths)
    indptr = torch.cat([lengths[:1], lengths.cumsum(0)])
    return Csr(indptr, torch.randint(12, (int(indptr[-1]),), dtype=torch.int32), 12).to(device)


def smallest_split_graph(device):
    """The interpreter takes a millisecond or more for each entry of a sparse kernel."""
    return graph_with_hubs(device, (0, 64, 5, 110, 0, 0, 340, 1, 0))


def check_maxima(device):
    matrix = smallest_split_graph(device)
    for dtype, width in (torch.bfloat16, 5), (torch.float32, 3):
        dense, values = torch.randn(12, width, device=device).round().to(dtype), torch.randn(12, width, device=device)
        dense[:, 0], dense[matrix.indices[0], 1] = -torch.inf, torch.nan
        top, on_host = maxima.row_maxima(matrix, dense), (matrix.to("cpu"), dense.cpu())
        torch.testing.assert_close(top.cpu(), by_numba(maxima.row_maxima, *on_host), equal_nan=True)
        weights = values if width == 3 else None
        expected = by_numba(
            maxima.matched_sums, on_host[0], top.cpu(), on_host[1], weights if weights is None else weights.cpu()
        )
        torch.testing.assert_close(
            maxima.matched_sums(matrix, top, dense, weights).cpu(), expected, rtol=1e-4, atol=1e-3
        )


def check_product(device, cases=((torch.float32, 130, True), (torch.bfloat16, 5, False), (torch.float16, 1, True))):
    for dtype, width, weighted in cases:
        matrix = smallest_split_graph(device)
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


def check_dropout(device):
    for dtype, width in (torch.float32, 300), (torch.float16, 8), (torch.bfloat16, 3):
        x, keys = torch.randn(width, 70).to(dtype).t(), torch.randint(-(2**63), 2**63 - 1, (70,))
        on_device = x.to(device).requires_grad_()
        out = dropout(on_device, 0.5, 3, keys.to(device))
        assert torch.equal(out.cpu(), by_numba(dropout, x, 0.5, 3, keys))
        assert torch.equal(torch.autograd.grad(out, on_device, on_device)[0], out)


def check_cut(device):
    graph = graph_with_hubs(device)
    for rows, cols in (([1, 2, 4, 6, 8], [0, 3, 4, 11]), ([0, 4], [1]), ([], [1]), ([3], [])):
        rows, cols = (torch.tensor(ids, dtype=torch.int64) for ids in (rows, cols))
        block, entries = cut_block(graph, rows, cols, with_entries=True)
        chosen = torch.isin(graph.row_indices().cpu(), rows) & torch.isin(graph.indices.cpu(), cols)
        assert torch.equal(entries.cpu(), chosen.nonzero()[:, 0])
        assert torch.equal(to_dense(block).cpu(), to_dense(graph).cpu()[rows][:, cols])
        with mock.patch.object(cutter, "_PIECE", 512):
            in_pieces, _ = cut_block(graph, rows, cols)
        torch.testing.assert_close((in_pieces.indptr, in_pieces.indices), (block.indptr, block.indices))


def check_some_rows(device):
    matrix = smallest_split_graph(device)
    rows, dense = torch.tensor([3, 0, 2, 3], device=device), torch.randn(12, 5, device=device, requires_grad=True)
    got, expected = spmm(matrix, dense, rows), (to_dense(matrix).float() @ dense)[rows]
    grad = torch.randn_like(got)
    got, expected = ([out, *torch.autograd.grad(out, dense, grad)] for out in (got, expected))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)


def check_entry_dots(device):
    matrix = graph_with_hubs(device).take_rows(torch.tensor([0, 2, 7], device=device))
    left, right = torch.randn(3, 150, device=device), torch.randn(12, 150, device=device)
    expected = (left[matrix.row_indices()] * right[matrix.indices]).sum(1)
    torch.testing.assert_close(product.entry_dots(matrix.pattern, left, right), expected, rtol=1e-4, atol=1e-4)


def check_permutation(device):
    for size, inverse in ((700, False), (700, True), (2**35 + 1, True), (2**62, False)):
        values, key = torch.randint(size, (20, 2)), 2**64 - size
        got = permute(values.to(device), size, key, inverse)
        assert torch.equal(got.cpu(), by_numba(permute, values, size, key, inverse))
    assert permute(torch.tensor([-1, 700], device=device), 700, 0).tolist() == [2**62] * 2
    run = permutation.permute_run(690, 20, 700, 5, torch.device(device))
    assert torch.equal(run.cpu(), by_numba(permute, torch.arange(690, 710) % 700, 700, 5))


def check_moments(device):
    x = torch.randn(600, 3, device=device) + 1e4
    variance, mean = torch.var_mean(x.double(), 0, correction=0)
    torch.testing.assert_close(column_moments(x), (mean.float(), 600 * variance.float()))


def check_normalising(device):
    """Row 2 has two loops, and row 1 none. The window leaves out the first row and the last."""
    indptr, indices = torch.tensor([0, 1, 1, 40, 42, 43]), torch.tensor([0, 3, 1, 3, *[0, 2] * 18, 4, 1, 2])
    for values, replace in ((None, False), (None, True), (torch.rand(43), True)):
        matrix, loops = Csr(indptr, indices.int(), 5, values).to(device), normalising.Loops(1, 2, 3, 2.0, replace)
        expected, weights = to_dense(matrix).cpu(), torch.tensor([2.0, 2.0, 2.0])
        if replace:
            weights[1:] = 1 if values is None else values[[3, 40]]
            expected[1:4, 2:].diagonal().zero_()
        expected[1:4, 2:].diagonal().add_(weights)
        degrees, found = normalising.degrees(matrix, loops)
        torch.testing.assert_close((degrees.cpu(), found.cpu()), (expected.sum(1).float(), weights))
        columns = torch.arange(5.0, device=device)
        out = normalising.normalised(matrix, loops, found, degrees, columns)
        expected *= torch.outer(degrees, columns).rsqrt().nan_to_num(posinf=0).cpu()
        torch.testing.assert_close(
            (to_dense(out).cpu(), to_dense(out.t()).cpu()), (expected, expected.t()), atol=1e-6, rtol=1e-5
        )
    matrix = Csr(indptr, indices.int(), 5).to(device)
    counts = to_dense(matrix).cpu()
    with_loops = counts + 2 * torch.eye(5)
    scales = with_loops.sum(1).rsqrt()
    alone = normalising.normalised_alone(matrix, normalising.Loops(0, 0, 5, 2.0, False))
    means = counts / counts.sum(1, keepdim=True).clamp(min=1)
    for out, expected in (alone, scales[:, None] * with_loops * scales), (normalising.averaging(matrix.pattern), means):
        got = to_dense(out).cpu(), to_dense(out.t()).cpu()
        torch.testing.assert_close(got, (expected, expected.t()), atol=1e-6, rtol=1e-5)


def check_draws(device):
    keys, path = torch.randint(-(2**63), 2**63 - 1, (70,)), [graph_with_hubs("cpu").t(), graph_with_hubs("cpu")]
    assert torch.equal(uniform(3, keys.to(device), 5).cpu(), by_numba(uniform, 3, keys, 5))
    starts, numbers = torch.arange(30) % 12, torch.arange(100, 130)
    for walk, given in ((walking.walk, path), (walking.wander, [9, 0, 2**40])):
        moved = [matrix.to(device) for matrix in given] if walk is walking.walk else given
        expected = by_numba(walk, given, starts, numbers, 4, 7)
        assert torch.equal(walk(moved, starts.to(device), numbers.to(device), 4, 7).cpu(), expected)
    offsets = torch.arange(5) * 100
    got = walking.windows(expected.to(device), offsets.to(device), 77, 3)
    assert torch.equal(got.cpu(), by_numba(walking.windows, expected, offsets, 77, 3))


def check_attention(device):
    matrix = smallest_split_graph(device)
    assert_attention_matches(matrix, "dot", 3, 5, depth=2, p=0.3, with_scores=True)
    assert_attention_matches(matrix, "gatv2", 2, 4, dtype=torch.bfloat16)


def sweep_attention(form, heads, channels, depth, device):
    matrix = smallest_split_graph(device)
    assert_attention_matches(matrix, form, heads, channels, depth=depth, p=0.1 * depth)


def sweep_product(dtype, width, device):
    check_product(device, [(dtype, width, weighted) for weighted in (False, True)])


def sweep_pass(norm, activation, device):
    for names in (), OPERANDS:
        assert_pass_matches(random_operands((70, 100), names, device=device), norm=norm, activation=activation, p=0.3)


def sweep_many_tiles(device):
    """More than backward has programs."""
    with mock.patch("scalegnn_kernels.fused.gpu._MOST_WARPS", 6):
        assert_pass_matches(random_operands((110, 600), device=device), norm="rms", activation="tanh")


def sweep_many_shifts(device):
    """More than are made at once."""
    with mock.patch("scalegnn_kernels.attention.gpu._SHIFTS_AT_ONCE", 1000):
        sweep_attention("dot", 2, 4, 3, device)


def check_formulas(device):
    formula_cases.check("sums twice", device, num_edges=5)


def sweep_formula(name, dtype, device):
    formula_cases.check(name, device, dtype, num_edges=11, is_summed=dtype == torch.float32)


# In small parts, so that a GPU's tests compile them side by side.
SWEEP = [partial(sweep_attention, *case) for case in (("gat", 3, 5, 2), ("gatv2", 1, 20, 1), ("dot", 2, 70, 0))]
SWEEP += [partial(sweep_product, *case) for case in itertools.product(guard.DTYPES, (1, 16, 47, 256))]
SWEEP += [partial(sweep_pass, *case) for case in itertools.product([None, "layer", "rms"], [None, *ACTIVATIONS])]
SWEEP += [partial(sweep_formula, *case) for case in itertools.product(formula_cases.CASES, formulas.DTYPES)]
SWEEP += [partial(sweep_many_tiles), partial(sweep_many_shifts)]
SWEEP += [partial(sampler_cases.sweep_neighbours), partial(sampler_cases.sweep_growing)]


def sweep(device):
    for part in SWEEP:
        part(device)


CHECKS = [check_product, check_pass, check_dropout_bits, check_cut, check_some_rows, check_entry_dots]
CHECKS += [check_permutation, check_moments, check_normalising, check_draws, *sampler_cases.CHECKS, check_attention]
CHECKS += [check_maxima, check_dropout, check_gather, check_formulas]


def interpret_on_the_cpu():
    jit.NUMBA_DEVICES.clear()
    guard.TRITON_DEVICES.add("cpu")
    warnings.filterwarnings("error", "The Triton kernel")
    torch.manual_seed(0)


if __name__ == "__main__":
    interpret_on_the_cpu()
    for name in sys.argv[1:]:
        (vars(sampler_cases) | globals())[name]("cpu")
    print(*(kernel.name for kernel in GUARDS if kernel.checked))
