import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_cases import repeatable
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from scalegnn_kernels import dropout, jit, uniform


@repeatable
@given(seed=st.integers(), keys=st.lists(st.integers(-(2**63), 2**63 - 1), max_size=20), width=st.integers(0, 70))
def test_bits_are_the_same_on_every_path(device, seed, keys, width):
    keys = torch.tensor(keys, dtype=torch.int64)
    got = uniform(seed, keys.to(device), width)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "NUMBA_DEVICES", set())
        assert_close(got.cpu(), uniform(seed, keys, width), rtol=0, atol=0)


def test_a_number_depends_only_on_seed_key_and_column(device):
    keys = torch.arange(50, device=device)
    assert torch.equal(uniform(3, keys[::7], 5), uniform(3, keys, 40)[::7, :5])


@pytest.mark.parametrize("stride", [1, 2**32])
def test_numbers_are_uniform_and_uncorrelated(stride):
    keys, size = torch.arange(8192) * stride, 8192
    numbers = uniform(0, keys, 128)
    assert numbers.min() >= 0 and numbers.max() < 1
    counts = numbers.histc(256, 0, 1)
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 255 + 5 * 510**0.5  # chi-squared, five sigma

    columns, rows = numbers.T, uniform(0, keys[:128], size)
    seeds = torch.stack([uniform(seed, keys[:128], 64).flatten() for seed in range(32)])
    for series in (columns, rows, seeds, torch.cat([columns, uniform(1, keys + 1, 128).T])):
        assert series.corrcoef().fill_diagonal_(0).abs().max() < 5.5 / size**0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("shape", "p"), [((37, 47), 0.3), ((5, 1), 0.0), ((5, 3), 1.0), ((0, 4), 0.5), ((4, 0), 0.5)])
def test_dropout_follows_uniform(device, dtype, shape, p):
    x = torch.randn(shape[::-1], dtype=dtype, device=device).T.requires_grad_()
    keys, upstream = torch.randperm(shape[0], device=device), torch.randn_like(x)
    keep = uniform(9, keys, shape[1]) >= p

    got, expected = dropout(x, p, 9, keys), torch.where(keep, x * (1 / (1 - p) if p < 1 else 0), 0)

    assert_close(got, expected)
    assert_close(torch.autograd.grad(got, x, upstream), torch.autograd.grad(expected, x, upstream))


def test_dropout_keeps_a_number_equal_to_p(device):
    keys = torch.arange(1, device=device)
    for column, p in enumerate(uniform(0, keys, 8)[0].tolist()):
        assert dropout(torch.ones(1, 8, device=device), p, 0, keys)[0, column] > 0


def test_dropout_is_differentiable_twice_and_stores_no_mask(device):
    x, keys = torch.randn(4, 3, dtype=torch.float64, device=device, requires_grad=True), torch.arange(4, device=device)
    assert dropout(x, 0.4, 1, keys).grad_fn.saved_tensors == ()
    for check in (gradcheck, gradgradcheck):
        assert check(lambda x: dropout(x, 0.4, 1, keys), x)


@pytest.mark.parametrize(("p", "rows", "message"), [(1.5, 4, "between 0 and 1"), (0.5, 3, r"\[3, F\]")])
def test_bad_dropout_is_refused(p, rows, message):
    with pytest.raises(ValueError, match=message):
        dropout(torch.ones(4, 2), p, 0, torch.arange(rows))
