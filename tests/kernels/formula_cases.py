"""Functions of each edge's rows, and a check of their formulas against torch up to the second derivative."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from scalegnn_kernels.formulas import FormulaInput, FormulaOutput, evaluate, gradient_of, trace

NODES = 7


def tensor_product(x, y, w, coefficients):
    """As e3nn writes one, with the components between the channels."""
    scalars, vectors = x[:, :12], x[:, 12:].reshape(-1, 12, 3)
    paths = [
        scalars * y[:, :1] * w[:, :12],
        torch.einsum("ec,em->ecm", scalars * w[:, 12:24], y[:, 1:]),
        torch.einsum("ecm,em->ec", vectors, 0.577 * y[:, 1:]) * w[:, 24:36],
        torch.einsum("eik,eci,ec->eck", torch.tensordot(y[:, 1:], coefficients, ([1], [1])), vectors, w[:, 36:]),
    ]
    return torch.cat([path.flatten(1) for path in paths], 1)


def equivariant(x, mu, direction, w):
    """As PaiNN, with the components in front of the channels."""
    _, along, across = (w * x).split(19, -1)
    return along * direction[..., None] + across * mu


# A function, and for each operand how it is read and its shape: by source, by target, by edge, or whole.
CASES = {
    "tensor product": (tensor_product, [("source", 48), ("edge", 4), ("edge", 48), ("whole", 3, 3, 3)]),
    "equivariant": (equivariant, [("source", 1, 57), ("source", 3, 19), ("edge", 3), ("edge", 1, 57)]),
    "narrow": (lambda a, b, c: (a - b + c).pow(3) / (2 + c.square()), [("source", 3), ("target", 3), ("edge", 3)]),
    "sums twice": (
        lambda q, k: (q * (q * k).sum(-1, keepdim=True)).mean(-1, keepdim=True) * k - 1,
        [("target", 2, 21), ("source", 2, 21)],
    ),
    "overlapping": (lambda a, w: a[:, :30] * a[:, 3:33] * w[:30] + a[:, :1], [("edge", 37), ("whole", 33)]),
    "a matrix each": (lambda x, m: 1 / (2 + (x @ m) ** 2), [("source", 1, 10), ("edge", 10, 12)]),
    "transposed": (lambda a, b: a.transpose(1, 2) * b, [("edge", 11, 17), ("source", 1, 11)]),
    "broadcast": (lambda a, s: torch.stack([s.expand_as(a), a.mul(a).neg_()], 2), [("source", 9), ("whole", 1, 1)]),
    "gated": (lambda a, b: (a - b).sigmoid() * F.silu(a) * (-b * b).exp(), [("source", 23), ("edge", 23)]),
    "wide": (lambda a, s: a * s, [("source", 300), ("whole",)]),
}


def check(name, device, dtype=torch.float32, num_edges=45, is_summed=True):
    function, operands = CASES[name]
    generator = torch.Generator().manual_seed(0)
    ends = {end: torch.randint(NODES - 1, (num_edges,), generator=generator) for end in ("source", "target")}
    kinds = [kind for kind, *_ in operands]
    rows = {"source": (NODES,), "target": (NODES,), "edge": (num_edges,), "whole": ()}
    shapes = [(*rows[kind], *shape) for kind, *shape in operands]
    formula = trace(function, [shape if kind == "whole" else (1, *shape) for kind, *shape in operands])

    def in_torch(*tensors):
        out = function(*(t[ends[kind]] if kind in ends else t for t, kind in zip(tensors, kinds[:count], strict=True)))
        return [out.new_zeros(NODES, *out.shape[1:]).index_add(0, ends["target"], out) if is_summed else out]

    def random(shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()

    count = len(operands)
    tensors = [random(shape) for shape in shapes]
    expected = in_torch(*tensors)
    writes = ["target" if is_summed else "edge"]
    on_device = {kind: index.to(device) for kind, index in ends.items()}
    for _ in range(3):
        sources = [
            FormulaInput(tensor.detach().to(device, dtype), on_device.get(kind), kind != "whole")
            for tensor, kind in zip(tensors, kinds, strict=True)
        ]
        destinations = [
            FormulaOutput(each.shape, on_device.get(kind), kind != "whole")
            for each, kind in zip(expected, writes, strict=True)
        ]
        for got, each in zip(evaluate(formula, num_edges, sources, destinations), expected, strict=True):
            noise = (
                100 * torch.finfo(dtype).eps * max(1.0, float(each.detach().norm(float("inf")) if each.numel() else 0))
            )
            assert_close(got.cpu(), each.detach().to(dtype), rtol=0, atol=noise)
        grads = [random(each.shape) for each in expected]
        formula = gradient_of(formula, (True,) * len(tensors), (True,) * len(grads))
        loss = sum((each * grad).sum() for each, grad in zip(expected, grads, strict=True))
        expected = torch.autograd.grad(loss, tensors, create_graph=True, materialize_grads=True)
        tensors, kinds, writes = tensors + grads, kinds + writes, kinds
