"""What a whole graph needs on its way to a device, and the gather's torch form."""

import pytest
import torch
from gather_cases import check_gather
from torch.testing import assert_close

from scalegnn_kernels import Csr, sorting
from scalegnn_kernels.gather import SplitRows
from scalegnn_kernels.symmetry import is_symmetric


def symmetry_of(edges, shape=(40, 40)):
    matrix, _ = Csr.from_coo(*edges, shape)
    return is_symmetric(matrix.indptr, matrix.indices, matrix.num_cols)


def test_a_pattern_is_symmetric_only_if_each_entry_comes_as_often_as_its_mirror_image():
    half = torch.randint(40, (2, 300))
    edges = torch.cat([half, half.flip(0), torch.tensor([[3, 3], [3, 3]])], 1)[:, torch.randperm(602)]
    cycle = torch.tensor([[0, 1, 2], [1, 2, 0]])  # It leaves each node's two degrees equal.
    assert symmetry_of(edges) and symmetry_of(edges[:, :0])
    assert not symmetry_of(edges, (40, 41))
    assert not symmetry_of(torch.cat([edges, cycle], 1))
    for extra in half[:, half[0] != half[1]].t()[:20]:
        assert not symmetry_of(torch.cat([edges, extra[:, None]], 1))


@pytest.mark.parametrize(("shape", "nnz"), [((30, 47), 900), ((5, 3), 0), ((200, 2), 70)])
def test_a_transpose_without_its_order_is_a_stable_sort_by_column(shape, nnz):
    matrix, _ = Csr.from_coo(torch.randint(shape[0], (nnz,)), torch.randint(shape[1], (nnz,)), shape)
    indptr, rows = sorting.transpose_without_order(matrix.indptr, matrix.indices, shape[1])
    columns, order = matrix.indices.long().sort(stable=True)
    assert_close(indptr, torch.searchsorted(columns, torch.arange(shape[1] + 1)))
    assert_close(rows.long(), matrix.row_indices()[order])


def test_the_gathers_torch_form_indexes_the_whole_table():
    check_gather("cpu")


def test_parts_that_make_no_table_are_refused():
    table, places = torch.zeros(2, 3), torch.zeros(4, dtype=torch.int32)
    with pytest.raises(ValueError, match="given together"):
        SplitRows(table, table)
    with pytest.raises(ValueError, match="must have rows like"):
        SplitRows(table, table.double(), places)
    with pytest.raises(ValueError, match="must not be empty"):
        SplitRows(table, table[:0], places)
