"""The comparison of a function with plain PyG under autocast: the same dtypes, and the same values to rounding."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lightning_scalegnn.layers.adapt import adapted
from support.shards import _values_and_gradients, plain_batch, sharded_batch, small_chunks

# A result may be this many of half precision's roundings from plain torch's.
ROUNDINGS = 4


class Mixed(NamedTuple):
    """How a case runs.

    Attributes:
        dtype: Autocast's.
        is_hidden: Whether `x` is a linear layer's result, and so has that dtype, rather than float32 features.
        covers_backward: Whether backward is under autocast too, as it is for a gradient that a step takes itself.
    """

    dtype: torch.dtype
    is_hidden: bool
    covers_backward: bool = False


class TorchRefuses(Exception):
    """The case fails under autocast without this package too, as where a write mixes dtypes."""


def compare(mixed, grid, sample, function, build=None, differentiate=("x",)):
    """As `shards.compare`."""

    def outcome(batch, is_cast=True):
        def autocast():
            return torch.autocast(grid.device.type, mixed.dtype, enabled=is_cast)

        def forward(module, batch):
            with autocast():
                if mixed.is_hidden:
                    batch.x = F.linear(batch.x, torch.eye(batch.x.size(1), device=grid.device))
                return function(module, batch)

        torch.manual_seed(0)
        module = build and build().to(grid.device)
        around_backward = autocast() if mixed.covers_backward else nullcontext()
        with adapted(module or torch.nn.Module()), small_chunks(device=4096), around_backward:
            return _values_and_gradients(forward, module, batch, differentiate)

    try:
        expected = outcome(plain_batch(sample).to(grid.device))
        exact = outcome(plain_batch(sample).to(grid.device), is_cast=False)
    except (RuntimeError, TypeError) as error:
        raise TorchRefuses(str(error)) from error
    grid.run.gathers.clear()
    grid.memo.next_batch()
    got = outcome(sharded_batch(sample, grid))
    for kind in expected:
        for at, (mine, theirs) in enumerate(zip(got[kind], expected[kind], strict=True)):
            assert_near(mine, theirs, exact[kind][at], mixed, f"{kind}[{at}]")
    return {operation: shape for (_, operation), shape in grid.run.gathers.items()}


def assert_near(got, expected, exact, mixed, name):
    """`got` is a few roundings from `expected`, or else about as near as that to float32's result, `exact`.

    The second covers what plain torch itself computes badly, such as a long sum in half precision.
    """
    rounding = ROUNDINGS * torch.finfo(mixed.dtype).eps
    if not isinstance(expected, torch.Tensor):
        assert_close(got, expected, rtol=rounding, atol=0)
        return
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{name}: {got.dtype}, not {expected.dtype}"
    if not expected.is_floating_point():
        assert torch.equal(got, expected), name
        return
    got, expected = (tensor.detach().cpu().double() for tensor in (got, expected))
    is_finite = expected.isfinite()
    assert got[is_finite].isfinite().all(), f"{name} is not finite"
    allowed = rounding * max(1.0, float(expected[is_finite].norm()))
    error = float((got - expected)[is_finite].norm())
    if error > allowed and exact.shape == expected.shape:
        exact = exact.detach().cpu().double()
        allowed += 2 * float((expected - exact)[is_finite].norm())
        error = float((got - exact)[is_finite].norm())
    assert error <= allowed, f"{name} is off by {error:.3g}, where rounding explains {allowed:.3g}"
