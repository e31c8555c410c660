"""The fused pass as separate calls in fp64, and a comparison with it."""

import torch
import torch.nn.functional as F

from scalegnn_kernels import row_pass, uniform

OPERANDS = ("bias", "weight", "shift", "residual")
EVERY_STAGE = {"norm": "layer", "activation": "relu", "p": 0.3}


def separate_calls(x, bias=None, weight=None, shift=None, residual=None, norm=None, activation=None, p=0.0, keys=None):
    y = x if bias is None else x + bias
    y = y if norm is None else getattr(F, f"{norm}_norm")(y, y.shape[1:], eps=1e-5)
    y = y if weight is None else y * weight
    y = y if shift is None else y + shift
    y = y if activation is None else getattr(F, activation)(y)
    if p:
        y = y * (uniform(0, keys.cpu(), x.shape[1]) >= p).to(x.device) / (1 - p if p < 1 else 1)
    return y + (0 if residual is None else residual)


def random_operands(shape, names=OPERANDS, dtype=torch.float32, device="cpu"):
    """Leaves that are not contiguous."""
    shapes = {name: shape if name in ("x", "residual") else shape[1:] for name in ("x", *names)}
    return {
        name: torch.randn(*size, 2, device=device).to(dtype)[..., 0].requires_grad_() for name, size in shapes.items()
    }


def assert_pass_matches(operands, **stages):
    x = operands["x"]
    stages["keys"] = torch.randint(-(2**62), 2**62, x.shape[:1], device=x.device)
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in operands.items()}

    got, expected = row_pass(**operands, **stages), separate_calls(**exact, **stages)
    grad = torch.randn_like(got)
    got_grads = torch.autograd.grad(got, list(operands.values()), grad)
    expected_grads = torch.autograd.grad(expected, list(exact.values()), grad.double())

    assert got.dtype == operands.get("residual", x).dtype
    for ours, theirs in zip((got, *got_grads), (expected, *expected_grads), strict=True):
        # One rounding to the dtype, or the error of an fp32 sum over the rows.
        tolerance = max(torch.finfo(ours.dtype).eps, 1e-11 if x.dtype == torch.float64 else 1e-4)
        torch.testing.assert_close(ours.double(), theirs, rtol=tolerance, atol=tolerance)
