"""Checks of each shape that a card may pick. As a script, it runs them under the interpreter."""

import itertools
import sys
from contextlib import contextmanager
from unittest import mock

import torch
import triton_cases
from attention_cases import assert_attention_matches, random_operands
from pass_cases import EVERY_STAGE, assert_pass_matches
from pass_cases import random_operands as random_rows
from triton_cases import graph_with_hubs, smallest_split_graph

from scalegnn_kernels import attention, dropout, entry_dots, maxima, row_pass, spmm
from scalegnn_kernels.gpu import guard
from scalegnn_kernels.gpu.tiles import TILES
from support.interpreter import programs_backwards


@contextmanager
def picked(tile):
    """Each kernel that has shapes runs this one. Its guard first compares it with the torch form, on split rows."""
    with mock.patch.object(guard.Guard, "_form_for", lambda self, *_: str(tile if self.work else TILES[0])):
        yield


def short_rows(device):
    """More than one program serves them in most shapes, and the last has rows to spare."""
    return graph_with_hubs(device, [0, 9, 1, 0, 2] * 7)


def check_columns(dtype, width, device):
    matrix = short_rows(device)
    matrix = matrix.with_values(torch.randn(matrix.nnz, device=device))
    dense, left = (torch.randn(rows, width, device=device).mul(2).round().to(dtype) for rows in reversed(matrix.shape))
    keys = torch.arange(len(left), device=device)

    def results(matrix, dense, left, keys):
        top = maxima.row_maxima(matrix, dense)
        ties = maxima.matched_sums(matrix, top, dense, dense)
        return spmm(matrix, dense), entry_dots(matrix.pattern, left, dense), top, ties, dropout(left, 0.3, 1, keys)

    expected = triton_cases.by_numba(results, matrix.to("cpu"), dense.cpu(), left.cpu(), keys.cpu())
    tolerance = max(1e-4, torch.finfo(dtype).eps)
    got = results(matrix, dense, left, keys)
    torch.testing.assert_close(got, expected, check_device=False, rtol=tolerance, atol=1e-3)
    for norm in ("layer", None):
        assert_pass_matches(random_rows((150, width), dtype=dtype, device=device), **EVERY_STAGE | {"norm": norm})


def check_heads(form, heads, channels, depth, dtype, device):
    assert_attention_matches(short_rows(device), form, heads, channels, depth, dtype, p=0.1 * depth)


def check_shape(tile, device):
    with picked(tile):
        check_columns(torch.float32, 20, device)
        check_heads("gat", 3, 4, 0, torch.float32, device)


def sweep_shape(tile, device):
    with picked(tile):
        for dtype, width in zip(itertools.cycle(guard.DTYPES), (1, 8, 47, 300, 100, 600)):
            check_columns(dtype, width, device)
        check_heads("gat", 8, 8, 2, torch.bfloat16, device)
        check_heads("gatv2", 3, 5, 1, torch.float32, device)
        check_heads("dot", 2, 16, 3, torch.float32, device)
        check_heads("dot", 1, 600, 0, torch.float16, device)


def all_results(device):
    """Of every kernel that adds floats, with hubs, in forward and backward."""
    torch.manual_seed(0)
    matrix = smallest_split_graph(device)
    values = torch.randn(matrix.nnz, device=device, requires_grad=True)
    rows = random_rows((12, 40), device=device)
    heads = random_operands(matrix, "dot", 2, 16, depth=2)
    out = spmm(matrix.with_values(values), row_pass(**rows, norm="layer"))
    attended = attention.attend(matrix, heads).out
    leaves = [values, *rows.values(), *(tensor for tensor in heads if tensor is not None)]
    return out, attended, *torch.autograd.grad(out.sin().sum() + attended.sin().sum(), leaves)


if __name__ == "__main__":
    triton_cases.interpret_on_the_cpu()
    name, *numbers = sys.argv[1:]
    if name == "order":
        first = all_results("cpu")
        with programs_backwards():
            torch.testing.assert_close(all_results("cpu"), first, rtol=0, atol=0)
    for number in numbers:
        globals()[name](TILES[int(number)], "cpu")
    print(
        *sorted({shape for guarded in triton_cases.GUARDS if guarded.work for *_, shape in guarded.checked}), sep="\n"
    )
