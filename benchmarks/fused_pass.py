"""Fused pass: layer norm, ReLU, dropout and a residual add on the sample at width 256, forward and backward.

The sides draw different masks, so they are compared without dropout, and by the share that it keeps.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, fingerprint, time_calls

WIDTH = 256
DROPOUT = 0.3

# From `x`, the norm's weight and shift, the residual, and the dropout probability.
Pass = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def run(options: Options) -> None:
    sides = [Side("scalegnn", with_scalegnn), Side("torch", with_torch)]
    # Rounding puts a few inputs of ReLU on different sides of zero, which changes their gradients.
    compare("Fused pass", sides, options, tolerance=2e-3, rows=options.nodes // 4, device=options.device)


def with_scalegnn(rows: int, device: str) -> dict[str, Measurement]:
    from scalegnn_kernels import row_pass

    keys = torch.arange(rows, device=device)

    def fused(x: Tensor, weight: Tensor, shift: Tensor, residual: Tensor, p: float) -> Tensor:
        return row_pass(
            x, norm="layer", weight=weight, shift=shift, activation="relu", p=p, keys=keys, residual=residual
        )

    return _measure(fused, rows, device)


def with_torch(rows: int, device: str) -> dict[str, Measurement]:
    def separate(x: Tensor, weight: Tensor, shift: Tensor, residual: Tensor, p: float) -> Tensor:
        return residual + F.dropout(F.layer_norm(x, (WIDTH,), weight, shift).relu_(), p)

    return _measure(separate, rows, device)


def _measure(apply: Pass, rows: int, device: str) -> dict[str, Measurement]:
    torch.manual_seed(0)
    x, residual, grad = (torch.randn(rows, WIDTH).to(device) for _ in range(3))
    weight, shift = (torch.randn(WIDTH).to(device) for _ in range(2))
    inputs = [tensor.requires_grad_() for tensor in (x, weight, shift, residual)]

    def work(p: float, backward: bool) -> list[Tensor]:
        out = apply(*inputs, p)
        results = [out, *torch.autograd.grad(out, inputs, grad)] if backward else [out]
        if device == "cuda":
            torch.cuda.synchronize()
        return results

    kept = (work(DROPOUT, False)[0] != residual).sum() / (work(0, False)[0] != residual).sum()
    if abs(kept - (1 - DROPOUT)) > 0.02:
        raise SystemExit(f"Dropout with p={DROPOUT} kept a share of {kept:.3f}.")
    check = fingerprint(*map(torch.atleast_2d, work(0, True)))
    return {
        case: Measurement(time_calls(lambda backward=backward: work(DROPOUT, backward), seconds=1)[0], check)
        for case, backward in (("forward", False), ("forward and backward", True))
    }
