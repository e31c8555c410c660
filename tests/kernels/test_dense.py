import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from scalegnn_kernels import dense, linear, matmul

LAYOUTS = {
    "contiguous": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.t().contiguous().t(),
    "sliced": lambda matrix: F.pad(matrix, (3, 2), value=torch.nan)[:, 3:-2],
    "sliced and transposed": lambda matrix: F.pad(matrix.t(), (3, 2), value=torch.nan)[:, 3:-2].t(),
    "strided": lambda matrix: torch.stack([matrix, matrix], 2)[..., 0],
}


@pytest.fixture(autouse=True)
def _use_the_kernel_for_every_shape(monkeypatch):
    monkeypatch.setattr(dense.function, "PREFERS_KERNEL", True)
    for limit in ("MIN_WORK", "MIN_SIDE", "MIN_ROWS_TO_TRANSPOSE"):
        monkeypatch.setattr(dense.function, limit, 1)


def integers(*shape, device):
    """Their products and sums are exact in any order."""
    return torch.randint(-8, 8, shape, device=device).float()


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (5, 3, 17), (101, 47, 100), (55, 300, 129), (47, 1500, 33), (0, 4, 3), (4, 0, 3), (4, 3, 0)]
)
def test_product_of_any_layouts_is_exact(shape, device):
    a, b, start = (integers(shape[i], shape[j], device=device) for i, j in ((0, 1), (1, 2), (0, 2)))
    for left, right in itertools.product(LAYOUTS.values(), repeat=2):
        operands, out = (left(a), right(b)), torch.full_like(start, torch.nan)
        assert torch.equal(matmul(*operands), a @ b)
        assert matmul(*operands, out=out) is out and torch.equal(out, a @ b)
        assert torch.equal(matmul(*operands, out=start.clone(), accumulate=True), start + a @ b)


def test_long_sum_has_fp32_accuracy():
    g, x = torch.rand(20_000, 9), torch.rand(20_000, 20)
    assert_close(matmul(g.t(), x).double(), g.t().double() @ x.double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 1, 700])
def test_linear_and_its_gradients_match_torch(rows, dtype, device):
    inputs = [
        integers(*shape, device=device).sign().to(dtype).requires_grad_() for shape in ((rows, 19), (7, 19), (7,))
    ]
    for operands in (inputs, inputs[:2]):
        with torch.autocast(device, torch.float16):
            got = checkpoint(linear, *operands, use_reentrant=False).mul_(2)
        expected = F.linear(*operands) * 2
        assert_close(got, expected)
        assert_close(torch.autograd.grad(got.sum(), operands), torch.autograd.grad(expected.sum(), operands))


def test_second_derivatives(device):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device).requires_grad_() for shape in ((5, 3), (2, 3), 2)]
    assert torch.autograd.gradgradcheck(linear, inputs)


def test_autograd_notices_that_out_was_overwritten(device):
    x, out = torch.ones(2, 2, device=device, requires_grad=True), torch.ones(2, 2, device=device)
    loss = (x * out).sum()
    assert not matmul(x, x, out=out).requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_bad_arguments_are_refused():
    a = torch.zeros(2, 3)
    with pytest.raises(ValueError, match="Cannot multiply"):
        matmul(a, a)
    with pytest.raises(ValueError, match="'out' must be contiguous"):
        matmul(a, a.t(), out=a[:, :2])
    with pytest.raises(ValueError, match="'accumulate'"):
        matmul(a, a.t(), accumulate=True)
    with pytest.raises(ValueError, match="'bias'"):
        linear(a, a, torch.zeros(3))
    with pytest.raises(RuntimeError, match="dtype"):
        linear(a, a.double())


def test_the_gradient_of_a_weight_with_few_inputs():
    x, weight, grad = (integers(*shape, device="cpu") for shape in ((50, 3), (40, 3), (50, 40)))
    linear(x, weight.requires_grad_()).backward(grad)
    assert torch.equal(weight.grad, grad.t() @ x)
