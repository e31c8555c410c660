import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_cases import assert_equals_dense, matrices, random_matrix, repeatable, to_dense
from torch.autograd import gradcheck

from scalegnn_kernels import Csr, spmm


@repeatable
@given(pairs=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9)), max_size=80), narrow=st.booleans())
def test_from_coo_sorts_stably_by_row(device, pairs, narrow):
    row, col = torch.tensor(pairs, dtype=torch.int32 if narrow else torch.int64, device=device).view(-1, 2).T
    matrix, order = Csr.from_coo(row, col, (8, 10))

    assert (matrix.shape, matrix.nnz) == ((8, 10), len(pairs))
    assert (matrix.indptr.dtype, matrix.indices.dtype, order.dtype) == (torch.int64, torch.int32, torch.int32)
    assert order.tolist() == sorted(range(len(pairs)), key=lambda entry: pairs[entry][0])
    assert matrix.row_indices().tolist() == row[order].tolist()
    assert matrix.indices.tolist() == col[order].tolist()


def test_columns_beyond_int32_are_kept(device):
    row, col = torch.tensor([[1, 0], [2**40, 3]], device=device)
    assert Csr.from_coo(row, col, (2, 2**41))[0].indices.tolist() == [3, 2**40]


@repeatable
@given(matrix=matrices())
def test_transpose_and_sums_match_dense(device, matrix):
    matrix = matrix.to(device)
    assert_equals_dense(to_dense(matrix.t()), to_dense(matrix).T)
    assert_equals_dense(matrix.row_sums(), to_dense(matrix).sum(1))
    assert matrix.row_sums().dtype == torch.float32


@repeatable
@given(matrix=matrices(), sides=st.sampled_from(["rows", "cols", "rows cols"]))
def test_scaled_matches_dense(device, matrix, sides):
    matrix = matrix.to(device)
    rows, cols = (torch.randn(size, 2, device=device)[:, 0] for size in matrix.shape)
    got = matrix.scaled(rows if "rows" in sides else None, cols if "cols" in sides else None)
    expected = to_dense(matrix) * (rows[:, None] if "rows" in sides else 1) * (cols if "cols" in sides else 1)
    assert_equals_dense(to_dense(got), expected)


@repeatable
@given(matrix=matrices(), data=st.data())
def test_diagonal_is_found_and_appended(device, matrix, data):
    matrix = matrix.to(device)
    first_row, first_col = (data.draw(st.integers(0, size)) for size in matrix.shape)
    count = data.draw(st.integers(0, min(matrix.shape[0] - first_row, matrix.shape[1] - first_col)))
    pairs = list(zip(matrix.row_indices().tolist(), matrix.indices.tolist(), strict=True))

    entries, d = matrix.diagonal_entries(first_row, first_col, count)
    expected = [(e, r - first_row) for e, (r, c) in enumerate(pairs) if 0 <= r - first_row == c - first_col < count]
    assert list(zip(entries.tolist(), d.tolist(), strict=True)) == expected

    diagonal = torch.randn(count, device=device)
    grown, dense = matrix.with_diagonal(first_row, first_col, diagonal), to_dense(matrix)
    dense[first_row : first_row + count, first_col : first_col + count] += diagonal.diag()
    assert_equals_dense(to_dense(grown), dense)
    assert grown.nnz == matrix.nnz + count
    assert torch.equal(grown.values[grown.indptr[first_row + 1 : first_row + count + 1] - 1], diagonal)


def test_values_are_promoted(device):
    matrix, factors = random_matrix(3, 3, 5, torch.float32).to(device), torch.ones(3, device=device)
    assert matrix.scaled(cols=factors.double()).values.dtype == torch.float64
    assert matrix.scaled(factors.bfloat16()).values.dtype == torch.float32
    assert matrix.with_diagonal(0, 0, factors.double()).values.dtype == torch.float64


@pytest.mark.parametrize("nnz", [0, 9])
def test_derived_matrices_are_differentiable(device, nnz):
    pattern = random_matrix(4, 5, nnz).to(device)

    def derive(values, diagonal, rows, cols):
        matrix = pattern.with_values(values).with_diagonal(1, 2, diagonal).scaled(rows, cols).t()
        return matrix.values, matrix.row_sums()

    inputs = [torch.randn(size, dtype=torch.float64, device=device, requires_grad=True) for size in (nnz, 3, 4, 5)]
    assert gradcheck(derive, inputs, nondet_tol=1e-12)


def test_patterns_are_cached_across_values():
    matrix = random_matrix(6, 6, 20, torch.float32)
    learnable = matrix.with_values(torch.randn(20, requires_grad=True))

    assert matrix.t() is matrix.t()
    assert learnable.t().values is not learnable.t().values
    assert learnable.t().indices is matrix.scaled(torch.ones(6)).t().indices
    first, second = (each.with_diagonal(0, 0, torch.randn(6)) for each in (matrix, learnable))
    assert first.t().indices is second.t().indices


def test_caches_built_in_inference_mode_serve_training(device):
    matrix = random_matrix(6, 6, 20, torch.float32).to(device)
    with torch.inference_mode():
        matrix.t()
        matrix.with_diagonal(0, 0, torch.ones(6, device=device)).t()
    weights = torch.ones(6, device=device, requires_grad=True)
    for each in (matrix.t(), matrix.with_diagonal(0, 0, weights).t()):
        each.scaled(weights, weights).values.sum().backward()


def test_blocks_are_freed_without_the_collector():
    gc.disable()
    try:
        matrix = random_matrix(6, 6, 20).with_diagonal(0, 0, torch.ones(6))
        out = spmm(matrix, torch.ones(6, 2, requires_grad=True))
        out.sum().backward()
        alive = [weakref.ref(tensor) for each in (matrix, matrix.t()) for tensor in (each.indices, each.values)]
        del matrix, out
        assert not any(tensor() is not None for tensor in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: Csr.from_coo(torch.tensor([3]), torch.tensor([0]), (3, 4)), IndexError, r"'row'.* 3, .*\[0, 3\)"),
        (lambda m: Csr.from_coo(torch.tensor([0]), torch.tensor([-1]), (3, 4)), IndexError, "'col'.* -1"),
        (lambda m: Csr.from_coo(torch.tensor([0]), torch.tensor([0, 1]), (3, 4)), ValueError, "'col' has 2"),
        (lambda m: Csr(m.indptr.int(), m.indices, 4), ValueError, "int64"),
        (lambda m: Csr(m.indptr, m.indices[1:], 4), ValueError, "from 0 to 4"),
        (lambda m: m.with_values(torch.ones(4)), ValueError, r"'values' must have shape \[5\]"),
        (lambda m: m.scaled(cols=torch.ones(3)), ValueError, r"'cols' must have shape \[4\]"),
        (lambda m: m.with_diagonal(1, 0, torch.ones(3)), ValueError, "leaves a matrix"),
        (lambda m: m.diagonal_entries(0, -1, 1), ValueError, "leaves a matrix"),
    ],
)
def test_bad_input_is_refused_before_a_kernel_reads_it(call, error, message):
    with pytest.raises(error, match=message):
        call(random_matrix(3, 4, 5))
