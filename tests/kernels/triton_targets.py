"""A script that compiles, for GPUs that need not be present, whatever the Triton launchers would launch."""

import itertools
import sys
from unittest import mock

import formula_cases
import torch
import triton
from sampler_targets import launch_sampler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from scalegnn_kernels import ACTIVATIONS
from scalegnn_kernels.attention import Operands, Settings, Upstream
from scalegnn_kernels.formulas import function, gradient_of, trace
from scalegnn_kernels.fused.reference import Stages
from scalegnn_kernels.gpu import (
    attention,
    formulas,
    fused,
    gather,
    guard,
    maxima,
    moments,
    normalising,
    permutation,
    product,
    randomness,
    walking,
)
from scalegnn_kernels.normalising import Loops

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def compiled(kernel, target, args, keywords):
    """Specialise the arguments as a launch does: by dtype, alignment, and constants for `None` and 1."""
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **keywords)
    options, *specialisation = kernel._pack_args(backend, keywords, *bound)
    return triton.compile(ASTSource(kernel, *specialisation), target, options.__dict__)


def compile_instead(kernel, *args, grid, warmup, **keywords):
    for name in sys.argv[2:]:
        target = TARGETS[name]
        assert compiled(kernel, target, args, keywords).asm["cubin" if target.backend == "cuda" else "hsaco"]
        print(name, kernel.__name__)


def launch_sparse(dtype, width, index_dtype, optional):
    indptr, indices = torch.tensor([0, 600]), torch.zeros(600, dtype=index_dtype)
    dense, rows, floats = torch.zeros(2, width, dtype=dtype), torch.tensor([0]), torch.ones(600)
    product.multiply(dense, indptr, indices, *((floats, rows, floats > 0) if optional else [None] * 3))
    product.entry_dots(dense, dense, indices.long(), indices)
    launch_sampler(index_dtype, optional)
    values, loops = floats if optional else None, Loops(0, 0, 1, 1.0, optional)
    normalising.normalise(indptr, indices, values, loops, floats, *normalising.degrees(indptr, indices, values, loops))
    moments.moments(dense)
    randomness.drop(dense, 0.5, 2**63, indptr)
    maxima.matched_sums(
        maxima.row_maxima(dense, indptr, indices), dense, dense.float() if optional else None, indptr, indices
    )
    permutation.walk(rows, 5, 2**63, optional)
    randomness.uniform(rows, 2**63, 2)
    walking.step(rows, rows, indptr, indices, 2**63, 0)
    walking.wander(rows, rows, 2**63)


def launch_gather(dtype, width, has_cache):
    table, ids = torch.zeros(2, width, dtype=dtype), torch.tensor([0])
    gather.gather(ids, 0, ids.int() if has_cache else None, table if has_cache else None, table)


def launch_pass(dtype, width, norm, activation, optional):
    x, vectors = torch.zeros(2, width, dtype=dtype), [torch.zeros(width) if optional else None] * 3
    stages = Stages(norm, activation=activation, p=0.5, seed=2**63, keys=torch.arange(2) if optional else None)
    fused.forward(x, vectors, x if optional else None, stages)
    fused.backward(x, x, vectors, stages, [True, optional, optional, optional])


def launch_attention(dtype, heads, channels, is_additive, optional, entries):
    indptr, indices = torch.tensor([0, entries]), torch.zeros(entries, dtype=torch.int32)
    table, per_head = torch.zeros(1, heads, channels, dtype=dtype), torch.zeros(1, heads)
    edge = (torch.zeros(entries, 3), torch.zeros(heads, channels, 3)) if optional else ()
    operands = Operands(table, table, table, table[0].float() if is_additive else None, *edge)
    settings = Settings(p=0.5, keys=indices.long(), with_scores=True) if optional else Settings()
    scores = attention.forward(indptr, indices, operands, settings).scores
    upstream = Upstream(table, per_head, per_head, scores)
    attention.backward(indptr, indices, (indptr, indices, indices if optional else None), operands, settings, upstream)


def launch_formula(name, dtype):
    """Its gradient, which has every kind of value and of store."""
    compute, operands = formula_cases.CASES[name]
    tensors = [torch.ones(shape if kind == "whole" else (1, *shape), dtype=dtype) for kind, *shape in operands]
    formula = gradient_of(trace(compute, [tensor.shape for tensor in tensors]), (True,) * len(tensors), (True,))
    index = torch.zeros(1, dtype=torch.long)
    accesses = [(None if kind in ("edge", "whole") else index, kind != "whole") for kind, *_ in operands]
    inputs = [function.FormulaInput(tensor, *access) for tensor, access in zip(tensors, accesses, strict=True)]
    outputs = [function.FormulaOutput(tensor.shape, *access) for tensor, access in zip(tensors, accesses, strict=True)]
    with mock.patch.object(function, "_results", lambda like, call: formulas.evaluate(like, "", call)):
        function.evaluate(formula, 1, [*inputs, function.FormulaInput(compute(*tensors), index)], outputs)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    launch_sparse(torch.bfloat16, 100, torch.int32, True)
    launch_pass(torch.float32, 256, "layer", "relu", True)
    launch_attention(torch.bfloat16, 8, 16, False, True, entries=2)
    launch_gather(torch.int32, 100, True)
    launch_formula("gated", torch.float32)
    if "sweep" in sys.argv:
        for name, dtype in zip(formula_cases.CASES, itertools.cycle(function.DTYPES)):
            launch_formula(name, dtype)
        launch_gather(torch.bfloat16, 128, True)
        launch_gather(torch.uint8, 1, False)
        launch_attention(torch.float32, 1, 47, True, True, entries=600)
        launch_attention(torch.float16, 8, 1, True, False, entries=600)
        for dtype, width in zip(guard.DTYPES, (1, 16, 256), strict=True):
            launch_sparse(dtype, width, torch.int64, False)
        options = (guard.DTYPES, (1, 47, 8192, 256), (None, "rms", "layer"), (None, *ACTIVATIONS), (False, True, True))
        for variant in itertools.islice(zip(*map(itertools.cycle, options), strict=True), 8):
            launch_pass(*variant)
