"""Maxima over neighbours, and the sums over ties, against loops."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from scalegnn_kernels import Csr, jit
from scalegnn_kernels.maxima import matched_sums, row_maxima

ROWS = st.lists(st.lists(st.integers(0, 6), max_size=9), max_size=5)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(ROWS, st.sampled_from([0, 1, 19]), st.sampled_from([torch.float32, torch.bfloat16]), st.booleans())
def test_kernels_and_their_torch_forms_equal_loops(rows, width, dtype, in_numba):
    generator = torch.Generator().manual_seed(width)
    levels = torch.tensor([-math.inf, -1, -1, 0, 0, 0, 2, 2, math.nan], dtype=dtype)
    dense = levels[torch.randint(len(levels), (7, width), generator=generator)]
    values = torch.randn(7, width, generator=generator)
    indptr = torch.tensor([0, *map(len, rows)]).cumsum(0)
    matrix = Csr(indptr, torch.tensor([column for row in rows for column in row], dtype=torch.int32), 7)
    with mock.patch.object(jit, "NUMBA_DEVICES", {"cpu"} if in_numba else set()):
        top = row_maxima(matrix, dense)
        counts, sums = (matched_sums(matrix, top, dense, weights) for weights in (None, values))
    assert top.shape == counts.shape == sums.shape == (len(rows), width)
    for number, row in enumerate(rows):
        expected = dense[row].amax(0) if row else dense.new_full((width,), -math.inf)
        assert_close(top[number], expected, rtol=0, atol=0, equal_nan=True)
        assert_close(counts[number], (dense[row] == expected).sum(0).float())
        assert_close(sums[number], ((dense[row] == expected) * values[row]).sum(0))


def test_operands_that_do_not_fit_are_refused():
    matrix = Csr(torch.tensor([0, 1]), torch.tensor([2]), 3)
    with pytest.raises(ValueError, match=r"shape \[2, 4\]"):
        row_maxima(matrix, torch.ones(2, 4))
    with pytest.raises(ValueError, match=r"shape \[3, 5\]"):
        matched_sums(matrix, torch.ones(1, 4), torch.ones(3, 4), torch.ones(3, 5))
