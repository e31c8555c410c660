import pytest
import torch
from torch.testing import assert_close

from scalegnn_kernels import column_moments


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 3), (2500, 37)])
def test_moments_and_their_gradient_match_torch(shape, dtype, device):
    x = torch.randn(shape[::-1], device=device).to(dtype).t().requires_grad_()
    exact = x.detach().double().requires_grad_()
    got, expected = column_moments(x), (exact.mean(0), exact.var(0, correction=0) * len(x))
    grads = [torch.randn_like(moment) for moment in got]

    assert_close(got, tuple(moment.to(torch.promote_types(dtype, torch.float32)) for moment in expected))
    (exact_grad,) = torch.autograd.grad(expected, exact, [grad.double() for grad in grads])
    assert_close(torch.autograd.grad(got, x, grads)[0], exact_grad.to(dtype))


def test_spread_survives_a_large_mean_and_an_outlying_first_row():
    x = torch.randn(5000, 4) + 1e5
    x[0, 0] = 0
    assert_close(column_moments(x)[1], (x.double().var(0) * 4999).float())


def test_no_rows_give_zeros_and_a_gradient(device):
    x = torch.zeros(0, 3, device=device, requires_grad=True)
    mean, m2 = column_moments(x)
    assert mean.tolist() == m2.tolist() == [0, 0, 0]
    assert torch.autograd.grad((mean + m2).sum(), x)[0].shape == (0, 3)


def test_second_derivatives(device):
    x = torch.randn(5, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(column_moments, x)
