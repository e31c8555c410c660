"""The Triton kernels: interpreted and compiled ahead of time, each in its own process, and on a GPU."""

import importlib.util
import itertools
from functools import partial

import pytest
import torch
import triton_cases
from pass_cases import EVERY_STAGE, random_operands
from triton_cases import run_script

from scalegnn_kernels import row_pass, spmm

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def test_interpreted_kernels_match_their_references():
    """Attention is slow to interpret. The simulated device trains with it."""
    checks = [check.__name__ for check in triton_cases.CHECKS if check is not triton_cases.check_attention]
    used = run_script("triton_cases.py", *checks, TRITON_INTERPRET="1")
    assert used.split() == [guard.name for guard in triton_cases.GUARDS if not guard.name.startswith("attention")]


@pytest.mark.long
def test_interpreted_attention_matches_its_reference():
    used = run_script("triton_cases.py", "check_attention", TRITON_INTERPRET="1")
    assert used.split() == ["attention.forward", "attention.backward"]


@pytest.mark.long
def test_interpreted_sweep():
    run_script("triton_cases.py", "sweep", TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("extent", "targets"),
    [
        ("one variant", ["sm_90", "gfx942"]),
        pytest.param("sweep", ["sm_80", "sm_90", "gfx90a", "gfx942"], marks=pytest.mark.long),
    ],
)
def test_kernels_compile_for_nvidia_and_amd(extent, targets, tmp_path):
    compiled = run_script("triton_targets.py", extent, *targets, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    kernels = ["_sum_rows", "_count", "_write", "_forward", "_backward", "_attend", "_pull_back"]
    kernels += ["_entry_dots", "_degrees", "_normalise", "_merge", "_walk", "_uniform", "_step", "_wander", "_choose"]
    kernels += ["_maxima", "_matched", "_drop", "_pull_back_shifts", "_gather"]
    kernels += ["_count_pieces", "_bound_pieces", "_number_columns", "_shares", "_take_masks", "_lengths", "_take_all"]
    kernels += ["_draw_any", "_insert", "_find_firsts", "_append", "_count_columns", "_link", "_place", "_formula"]
    expected = itertools.product(targets, kernels)
    assert set(compiled.splitlines()) == set(map(" ".join, expected))


def name_of(check):
    return f"{check.func.__name__}{list(check.args)}" if isinstance(check, partial) else check.__name__


@pytest.mark.gpu
@pytest.mark.parametrize("check", [*triton_cases.CHECKS, *triton_cases.SWEEP], ids=name_of)
def test_kernels_match_their_references_on_a_gpu(check):
    check("cuda")
    assert not [guard.name for guard in triton_cases.GUARDS if guard.failed]


@pytest.mark.gpu
def test_host_does_not_wait_after_the_first_use():
    matrix, keys = triton_cases.graph_with_hubs("cuda"), torch.arange(12, device="cuda")
    operands = random_operands((12, 64), device="cuda")

    def step():
        spmm(matrix, row_pass(**operands, **EVERY_STAGE, keys=keys)).sum().backward()

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
