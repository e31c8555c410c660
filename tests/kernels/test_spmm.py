import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_cases import assert_equals_dense, matrices, random_matrix, repeatable, to_dense
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from scalegnn_kernels import Csr, spmm
from scalegnn_kernels.product import panels


@repeatable
@given(matrix=matrices(), width=st.integers(0, 16))
def test_product_matches_dense(device, matrix, width):
    matrix, dense = matrix.to(device), torch.randn(width, matrix.shape[1], device=device).T.requires_grad_()
    got, expected = spmm(matrix, dense), to_dense(matrix) @ dense.double()
    assert_equals_dense(got, expected)
    assert_equals_dense(grad(got.sum(), dense)[0], grad(expected.sum(), dense)[0])


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, width) for width in (0, 1, 7, 47, 100, 256, 257, 515)]
    + [(torch.float64, 7), (torch.float64, 131), (torch.bfloat16, 47), (torch.float16, 47)],
)
def test_values_and_gradients_at_any_width(device, dtype, width):
    matrix = random_matrix(23, 17, 90, torch.float32).to(device)
    inputs = (matrix.values.requires_grad_(), torch.randn(17, width, dtype=dtype, device=device, requires_grad=True))
    upstream = torch.randn(23, width, dtype=dtype, device=device)

    got, expected = spmm(matrix, inputs[1]), (to_dense(matrix) @ inputs[1].double()).to(dtype)

    assert_close(got, expected)
    for ours, theirs in zip(grad(got, inputs, upstream), grad(expected, inputs, upstream), strict=True):
        # An entry's gradient sums up to 515 products in fp32.
        assert_close(ours, theirs, atol=1e-4, rtol=2 * torch.finfo(ours.dtype).eps)


@repeatable
@given(matrix=matrices(), count=st.integers(1, 3), cut=st.floats(0, 1))
def test_products_in_panels_match_dense(matrix, count, cut):
    """The matrix's rows come in two bands, and are every other row of a larger one."""
    num_rows, num_cols = matrix.shape
    parts = torch.arange(num_rows).tensor_split([int(cut * num_rows)])
    bands = [(2 * rows, matrix.take_rows(rows)) for rows in parts]
    whole = torch.zeros(2 * num_rows, num_cols, dtype=torch.float64)
    whole[::2] = to_dense(matrix).detach()
    of_rows, of_columns = (torch.randn(length, count * panels.WIDTH) for length in whole.shape)

    out = of_rows.clone()
    panels.add_product(out, bands, of_columns)
    assert_equals_dense(out, of_rows + whole @ of_columns.double())
    out = of_columns.clone()
    panels.add_transposed_product(out, bands, of_rows)
    assert_equals_dense(out, of_columns + whole.t() @ of_rows.double())


def test_operand_large_enough_to_be_prefetched():
    matrix, dense = random_matrix(9, 20_000, 60, torch.float32), torch.randn(20_000, 47)
    assert_equals_dense(spmm(matrix, dense), to_dense(matrix) @ dense.double())


def test_bf16_is_summed_in_fp32_and_rounded_like_torch(device):
    dense = torch.randint(-200, 200, (300, 47), device=device).bfloat16()
    dense[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    matrix = Csr(torch.tensor([0, 300]), torch.arange(300, dtype=torch.int32), 300, torch.ones(300)).to(device)
    assert_close(spmm(matrix, dense)[0], dense.float().sum(0).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_int64_indices_and_fp64_values_serve_fp32(device):
    narrow = random_matrix(5, 6, 20, torch.float64).to(device)
    dense = torch.randn(6, 3, device=device)
    got = spmm(Csr(narrow.indptr, narrow.indices.long(), 6, narrow.values), dense)
    assert_close(got, (to_dense(narrow) @ dense.double()).float())


def test_product_is_differentiable_twice(device):
    pattern = random_matrix(4, 5, 9).to(device)
    inputs = [torch.randn(size, dtype=torch.float64, device=device, requires_grad=True) for size in (9, (5, 3))]
    for check in (gradcheck, gradgradcheck):
        assert check(lambda values, dense: spmm(pattern.with_values(values), dense), inputs, nondet_tol=1e-12)


def test_autocast_changes_nothing(device):
    matrix, dense = random_matrix(5, 6, 20, torch.float32).to(device), torch.randn(6, 3, device=device)
    expected = spmm(matrix, dense)
    with torch.autocast(device, torch.bfloat16):
        assert_close(spmm(matrix, dense), expected)


def test_result_is_the_same_on_any_number_of_threads():
    matrix, dense = random_matrix(200, 50, 5000, torch.float32), torch.randn(50, 47)
    results = []
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        results.append(spmm(matrix.with_values(matrix.values), dense))
    assert all(torch.equal(result, results[0]) for result in results)


def test_dense_is_saved_only_for_the_gradient_of_the_values():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        spmm(random_matrix(5, 6, 20, torch.float32), torch.randn(6, 3, requires_grad=True))
    assert saved == []


def _learnable_layer(pattern, values, dense):
    matrix = pattern.with_values(values).with_diagonal(0, 0, values.new_ones(min(pattern.shape)))
    return spmm(matrix.scaled(matrix.row_sums()).t(), dense)


def test_checkpointing_survives_caches_that_fill_in_the_first_pass(device):
    pattern = random_matrix(5, 6, 20).to(device)
    inputs = [torch.randn(size, device=device, requires_grad=True) for size in (20, (5, 3))]
    got = grad(checkpoint(_learnable_layer, pattern, *inputs, use_reentrant=False).sum(), inputs)
    assert_close(got, grad(_learnable_layer(pattern, *inputs).sum(), inputs))


@pytest.mark.parametrize("empty", [(5, 6, 0, 3), (0, 6, 0, 3), (5, 0, 0, 3), (5, 6, 20, 0)])
def test_empty_input_builds_the_same_autograd_graph(device, empty):
    def nodes(node):
        return node and (node.name(), [nodes(parent) for parent, _ in node.next_functions])

    def graph(rows, cols, nnz, width):
        inputs = [torch.randn(size, device=device, requires_grad=True) for size in (nnz, (rows, width))]
        out = _learnable_layer(random_matrix(rows, cols, nnz).to(device), *inputs)
        grad(out.sum(), inputs)
        return nodes(out.grad_fn)

    assert graph(*empty) == graph(5, 6, 20, 3)


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"shape=\(5, 6\).*\[5, 3\]"):
        spmm(random_matrix(5, 6, 20), torch.ones(5, 3))
    with pytest.raises(TypeError, match="int16"):
        spmm(random_matrix(5, 6, 20), torch.ones(6, 3, dtype=torch.int16))
