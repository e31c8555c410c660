import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from scalegnn_kernels import rectified


def in_torch(indptr, first, second):
    runs = torch.arange(len(indptr) - 1).repeat_interleave(indptr.diff())
    return first.new_zeros(len(indptr) - 1, *first.shape[1:]).index_add(0, runs, (first + second).relu())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), max_size=6), st.sampled_from([(), (0,), (1,), (19,), (2, 3)]), st.booleans())
def test_sums_and_gradients_are_torchs_at_zero_infinity_and_nan(lengths, shape, is_nested):
    indptr, generator = torch.tensor([0, *lengths]).cumsum(0), torch.Generator().manual_seed(0)
    levels = torch.tensor([-2, -1, 0, 1, 2, 1, -1, math.inf, -math.inf, math.nan])
    terms = levels[torch.randint(len(levels), (2, sum(lengths), *shape), generator=generator)]
    grad, terms = torch.randn(len(lengths), *shape, generator=generator), [t.requires_grad_() for t in terms]
    ours, theirs = (
        [out := sums(indptr, *terms), *torch.autograd.grad(out, terms, grad, create_graph=is_nested)]
        for sums in (rectified.sums, in_torch)
    )
    assert_close(ours, theirs, equal_nan=True)


def test_second_derivatives():
    terms = [torch.randn(7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(n)) for n in (0, 1)]
    indptr = torch.tensor([0, 3, 3, 7])
    assert torch.autograd.gradgradcheck(
        lambda *terms: rectified.sums(indptr, *terms).square(), [term.requires_grad_() for term in terms]
    )
