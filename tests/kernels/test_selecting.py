import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_cases import assert_equals_dense, matrices, random_matrix, repeatable, to_dense


@repeatable
@given(matrix=matrices(), count=st.integers(0, 20))
def test_taken_rows_may_repeat_in_any_order(matrix, count, device):
    matrix = matrix.to(device)
    rows = torch.randint(max(matrix.shape[0], 1), (count if matrix.shape[0] else 0,), device=device)
    taken = matrix.take_rows(rows)
    assert (taken.values is None) == (matrix.values is None)
    assert_equals_dense(to_dense(taken), to_dense(matrix)[rows])


@repeatable
@given(matrix=matrices(max_size=40))
def test_unused_columns_can_be_dropped(matrix, device):
    matrix = matrix.to(device)
    used = matrix.used_columns()
    assert used.dtype == torch.int64 and used.tolist() == sorted(set(matrix.indices.tolist()))
    for ids in (used, torch.randperm(matrix.num_cols, device=device)):
        assert_equals_dense(to_dense(matrix.keep_columns(ids)), to_dense(matrix)[:, ids])


def test_bad_ids_are_refused():
    matrix = random_matrix(5, 4, 100)
    with pytest.raises(IndexError, match="'rows' holds the index 5"):
        matrix.take_rows(torch.tensor([5]))
    with pytest.raises(ValueError, match="leaves out column 2"):
        matrix.keep_columns(torch.tensor([0, 1, 3]))
