"""The kernels' shapes: their machine code, their results, and that no order of their programs changes a bit."""

import json

import pytest
import shape_cases
import torch
from triton_cases import run_script

from scalegnn_kernels.gpu.tiles import TILES
from support.marks import long, needs_triton

pytestmark = needs_triton

SPARSE = [
    "product 16",
    "product 64",
    "product 100",
    "product 256",
    "maxima 16",
    "maxima 256",
    "GAT 8 x 8",
    "GAT 4 x 64",
]


def machine_code(tmp_path, dtype, tile, *cases):
    lines = run_script(
        "machine_code.py", dtype, str(tile), *cases, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)
    )
    kernels = [json.loads(line) for line in lines.splitlines()]
    assert kernels and {kernel["case"] for kernel in kernels} >= set(cases)
    return kernels


def test_the_first_shape_has_no_barrier_wide_loads_and_few_registers(tmp_path):
    for kernel in machine_code(tmp_path, "float32", 0, *SPARSE, "pass 256", "dropout 64"):
        assert kernel["barriers"] == kernel["atomics"] == kernel["spilled bytes"] == 0, kernel
        assert kernel["wide loads"] > 0 and kernel["registers"] <= 96, kernel


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tile", range(len(TILES)))
def test_no_shape_has_a_barrier_in_a_loop_or_an_atomic(dtype, tile, tmp_path):
    for kernel in machine_code(tmp_path, dtype, tile):
        assert kernel["barriers in loops"] == kernel["atomics"] == 0, kernel
        assert kernel["loads in loops"] > 0 or kernel["kernel"] in ("_forward", "_drop", "_pull_back_shifts"), kernel
        # Rows of 200 bytes are aligned to 8.
        assert kernel["wide loads"] > 0 or (dtype, kernel["case"]) == ("bfloat16", "product 100"), kernel


def interpreted(name, tiles):
    return set(run_script("shape_cases.py", name, *map(str, tiles), TRITON_INTERPRET="1").splitlines())


def test_each_other_shape_matches_its_torch_form():
    others = range(1, len(TILES))
    assert interpreted("check_shape", others) == {str(TILES[tile]) for tile in others}


@pytest.mark.parametrize("tile", long(*range(len(TILES))))
def test_each_shape_matches_at_many_widths(tile):
    assert interpreted("sweep_shape", [tile]) == {str(TILES[tile])}


@pytest.mark.long
def test_no_bit_depends_on_the_order_of_the_programs():
    assert interpreted("order", []) == {str(TILES[0])}


@pytest.mark.gpu
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_shape_matches_on_a_gpu(tile):
    shape_cases.sweep_shape(tile, "cuda")


@pytest.mark.gpu
def test_each_run_on_a_gpu_gives_the_same_bits():
    first = shape_cases.all_results("cuda")
    for _ in range(5):
        torch.testing.assert_close(shape_cases.all_results("cuda"), first, rtol=0, atol=0)
