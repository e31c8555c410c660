"""Sparse attention: values and gradients of each form, on awkward patterns."""

import pytest
import torch
from attention_cases import FORMS, assert_attention_matches, by_edges, random_operands
from hypothesis import given, settings
from hypothesis import strategies as st
from triton_cases import graph_with_hubs

from scalegnn_kernels import Csr
from scalegnn_kernels.attention import Settings, attend, cpu, reference


def random_pattern(rows, columns, entries, device="cpu"):
    row, column = (torch.randint(max(size, 1), (entries,)) for size in (rows, columns))
    return Csr.from_coo(row, column, (rows, columns))[0].to(device)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("heads", "channels", "depth"), [(8, 16, 0), (3, 5, 2), (1, 47, 3), (19, 1, 1)])
def test_attention_matches_softmax_over_listed_edges(device, form, heads, channels, depth, monkeypatch):
    monkeypatch.setattr(reference, "_GATHER_LIMIT", 2**15)
    assert_attention_matches(
        graph_with_hubs(device), form, heads, channels, depth, p=0.1 * depth, with_scores=depth > 1
    )


@pytest.mark.parametrize("form", FORMS)
def test_bf16_is_summed_in_fp32(device, form):
    assert_attention_matches(graph_with_hubs(device), form, 2, 20, depth=2, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("form", "heads", "channels", "depth"),
    [("dot", 3, 20, 2), *(pytest.param(form, 9, 7, 0, marks=pytest.mark.long) for form in FORMS)],
)
def test_a_kernel_for_its_own_sizes(form, heads, channels, depth, monkeypatch):
    monkeypatch.setattr(cpu, "_SPECIALISED_FROM", 0)
    assert_attention_matches(graph_with_hubs("cpu"), form, heads, channels, depth, p=0.2)
    assert any(f"Constant({channels})" in str(signature) for signature in cpu._backward.signatures)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FORMS), *(st.integers(0, most) for most in (9, 9, 40, 18, 3)), st.integers(1, 35))
def test_any_sizes(form, rows, columns, entries, heads, depth, channels):
    torch.manual_seed(entries)
    matrix = random_pattern(rows, columns, entries if rows * columns else 0)
    assert_attention_matches(matrix, form, heads, channels, depth, with_scores=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_huge_scores_do_not_overflow(device, form, offset):
    matrix = random_pattern(7, 9, 40, device)
    operands = random_operands(matrix, form, 2, 1)
    with torch.no_grad():
        operands.key.copy_(torch.arange(9.0)[:, None, None] * 40 + offset)
        operands.query.sign_()
    # fp32 holds such a score, and so its weight, only to 1e-3.
    assert_attention_matches(matrix, form, 2, 1, operands=operands, tolerance=2e-3)


def test_a_row_without_entries_gives_zeros(device):
    matrix = graph_with_hubs(device)
    out, lse, _ = attend(matrix, random_operands(matrix, "dot", 2, 3))
    assert not out[[0, 4, 5, 8]].any()
    assert (lse[[0, 4, 5, 8]] < -1e38).all() and lse.isfinite().all()


@pytest.mark.parametrize("form", FORMS)
def test_second_derivatives(device, form):
    matrix, results = random_pattern(6, 5, 20, device), []
    operands = random_operands(matrix, form, 2, 3, depth=2)
    inputs = [tensor for tensor in operands if tensor is not None]
    for function in (attend, by_edges):
        first = torch.autograd.grad(function(matrix, operands, Settings())[0].square().sum(), inputs, create_graph=True)
        results.append(torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)


def test_nothing_of_size_entries_by_channels_is_kept():
    matrix, sizes = random_pattern(10, 10, 5000), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.numel()), t)[1], lambda t: t):
        attend(matrix, random_operands(matrix, "dot", 4, 8))
    assert 0 < sum(sizes) < matrix.nnz


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"key": torch.zeros(4, 2, 3)}, {}, r"'key' must be \[5, 2, 3\]"),
        ({"query": torch.zeros(6, 6)}, {}, "rows, heads, channels"),
        ({"edge": torch.zeros(20, 2)}, {}, "together"),
        ({}, {"p": 0.5}, "needs 'keys'"),
        ({}, {"p": 1.5}, "between 0 and 1"),
    ],
)
def test_wrong_operands_are_named(change, options, message):
    matrix = random_pattern(6, 5, 20)
    with pytest.raises(ValueError, match=message):
        attend(matrix, random_operands(matrix, "dot", 2, 3)._replace(**change), Settings(**options))
