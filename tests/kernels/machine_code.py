"""A script that compiles what the launchers launch, for an H100, and prints what its machine code is like, as JSON."""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
from triton.runtime.jit import JITFunction
from triton_targets import TARGETS, compiled

from scalegnn_kernels.attention import Operands, Settings, Upstream
from scalegnn_kernels.fused.reference import Stages
from scalegnn_kernels.gpu import attention, fused, maxima, product, randomness
from scalegnn_kernels.gpu.tiles import TILES

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
ENTRIES = 600  # enough for the launch that splits hubs
INDPTR = torch.tensor([0, ENTRIES])
INDICES = torch.zeros(ENTRIES, dtype=torch.int32)


def dump(cubin, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [TOOLS / "cuobjdump", flag, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, env={"PATH": str(TOOLS)})


def in_loops(code):
    """The instructions. A loop ends in a conditional branch to an earlier address."""
    instructions = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)}
    branches = {address: re.match(r"(?:@\S+ BRA|BRA\.U !?UP).*0x(\w+)", text) for address, text in instructions.items()}
    loops = [range(int(branch[1], 16), address) for address, branch in branches.items() if branch]
    return [text for address, text in instructions.items() if any(address in loop for loop in loops)]


def describe(case, kernel, *args, grid, warmup, **keywords):
    cubin = compiled(kernel, TARGETS["sm_90"], args, keywords).asm["cubin"]
    usage, code = dump(cubin, "-res-usage"), dump(cubin, "-sass")
    facts = {
        "case": case,
        "kernel": kernel.__name__,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "barriers": len(re.findall(r"\bBAR\.", code)),
        "barriers in loops": sum("BAR." in text for text in in_loops(code)),
        "loads in loops": sum("LDG" in text for text in in_loops(code)),
        "wide loads": len(re.findall(r"\bLDG\S*\.128", code)),
        "atomics": len(re.findall(r"\b(?:ATOM|RED)[GS]?\.", code)),
    }
    print(json.dumps(facts))


def multiply(width, dtype, tile):
    product.multiply(torch.zeros(2, width, dtype=dtype), INDPTR, INDICES, torch.ones(ENTRIES), None, None, tile)


def take_maxima(width, dtype, tile):
    dense = torch.zeros(1, width, dtype=dtype)
    maxima.matched_sums(maxima.row_maxima(dense, INDPTR, INDICES, tile), dense, dense.float(), INDPTR, INDICES, tile)


def attend(heads, channels, dtype, tile, is_gat=True, depth=0):
    values, per_head = torch.zeros(1, heads, channels, dtype=dtype), torch.zeros(1, heads)
    keys = per_head[..., None].to(dtype) if is_gat else values
    edge = (torch.zeros(ENTRIES, depth), torch.zeros(*keys.shape[1:], depth)) if depth else ()
    operands = Operands(keys, keys, values, torch.ones(heads, 1) if is_gat else None, *edge)
    attention.forward(INDPTR, INDICES, operands, Settings(), tile)
    transposed = INDPTR, INDICES, INDICES if depth else None
    attention.backward(INDPTR, INDICES, transposed, operands, Settings(), Upstream(values, per_head, per_head), tile)


def pass_rows(width, dtype, tile):
    x, vectors = torch.zeros(2, width, dtype=dtype), [torch.zeros(width)] * 3
    stages = Stages("layer", activation="relu", p=0.3, keys=torch.arange(2))
    fused.forward(x, vectors, x, stages, tile)
    fused.backward(x, x, vectors, stages, [True] * 4, tile)


def drop(width, dtype, tile):
    randomness.drop(torch.zeros(2, width, dtype=dtype), 0.3, 1, torch.arange(2), tile)


CASES = {f"product {width}": partial(multiply, width) for width in (16, 64, 100, 256)}
CASES |= {f"maxima {width}": partial(take_maxima, width) for width in (16, 256)}
CASES |= {"GAT 8 x 8": partial(attend, 8, 8), "GAT 4 x 64": partial(attend, 4, 64)}
CASES |= {f"pass {width}": partial(pass_rows, width) for width in (16, 256)}
CASES |= {"dropout 64": partial(drop, 64)}
CASES |= {"dot 8 x 16": partial(attend, 8, 16, is_gat=False)}
CASES |= {"edges 8 x 16": partial(attend, 8, 16, is_gat=False, depth=2)}

if __name__ == "__main__":
    dtype_name, tile_number, *names = sys.argv[1:]
    for name in names or CASES:
        JITFunction.run = lambda *args, case=name, **keywords: describe(case, *args, **keywords)
        CASES[name](getattr(torch, dtype_name), TILES[int(tile_number)])
