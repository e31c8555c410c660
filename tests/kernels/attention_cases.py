"""Sparse attention against PyG's softmax on listed edges, in fp64."""

import torch
import torch.nn.functional as F
from torch_geometric.utils import scatter, softmax

from scalegnn_kernels import dropout
from scalegnn_kernels.attention import Operands, Settings, attend

FORMS = ("gat", "gatv2", "dot")


def random_operands(matrix, form, heads, channels, depth=0, dtype=torch.float32):
    """With few binary digits, so that no rounding moves a sum across the leaky ReLU's kink."""
    (rows, columns), width = matrix.shape, 1 if form == "gat" else channels

    def normal(*shape, dtype=dtype):
        return torch.randn(shape).mul(8).round().div(8).to(matrix.device, dtype).requires_grad_()

    return Operands(
        normal(rows, heads, width),
        normal(columns, heads, width),
        None if form == "gatv2" else normal(columns, heads, channels),
        None if form == "dot" else normal(heads, width, dtype=torch.promote_types(dtype, torch.float32)),
        normal(matrix.nnz, depth) if depth else None,
        normal(heads, width, depth) if depth else None,
    )


def by_edges(matrix, operands, settings):
    query, key, value, att, edge, projection = (None if tensor is None else tensor.double() for tensor in operands)
    row, column, rows = matrix.row_indices(), matrix.indices.long(), matrix.shape[0]
    shift = 0 if edge is None else (projection * edge[:, None, None]).sum(3)
    messages = (key if value is None else value)[column] + (shift if att is None else 0)
    if att is None:
        scores = (query[row] * (key[column] + shift)).sum(2) / query.size(2) ** 0.5
    else:
        scores = (att * F.leaky_relu(query[row] + key[column] + shift, settings.slope)).sum(2)
    weights = softmax(scores, row, num_nodes=rows)
    if settings.p:
        padded = F.pad(weights, (settings.first_head, 0))
        weights = dropout(padded, settings.p, settings.seed, settings.keys)[:, settings.first_head :]
    lse = torch.stack([scores[row == r].logsumexp(0) for r in range(rows)]) if rows else scores[:0]
    return scatter(weights[..., None] * messages, row, dim_size=rows), lse, scores


def assert_attention_matches(
    matrix, form, heads, channels, depth=0, dtype=torch.float32, operands=None, tolerance=2e-4, **options
):
    operands = operands or random_operands(matrix, form, heads, channels, depth, dtype)
    keys = torch.randint(2**62, (matrix.nnz,), device=matrix.device) if options.get("p") else None
    settings, inputs = Settings(0.1, seed=5, keys=keys, first_head=3, **options), [t for t in operands if t is not None]
    has_entries, results = matrix.indptr.diff() > 0, []
    for out, lse, scores in (attend(matrix, operands, settings), by_edges(matrix, operands, settings)):
        outputs = [out, lse[has_entries], *[scores] * settings.with_scores]
        generator = torch.Generator().manual_seed(0)
        grads = [torch.randn(o.shape, generator=generator).bfloat16().to(o) for o in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, inputs, grads)])
    assert results[0][0].dtype == dtype
    tolerance = max(tolerance, 4 * torch.finfo(dtype).eps)
    for got, exact in zip(*results, strict=True):
        scale = max(1.0, float(exact.detach().abs().max())) if exact.numel() else 1.0
        torch.testing.assert_close(got.double(), exact.double(), rtol=tolerance, atol=tolerance * scale)
