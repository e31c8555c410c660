"""A formula on the CPU. Each row of a result is written by one thread, in the order of the edges."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels import threads
from scalegnn_kernels.formulas.call import FormulaCall
from scalegnn_kernels.formulas.formula import only
from scalegnn_kernels.formulas.machine_code import compiled

_LANES_PER_NANOSECOND = 8


def evaluate(call: FormulaCall) -> list[Tensor]:
    results = call.new_results(torch.device("cpu"))
    matrices = [number for matrix in call.operands + results for number in (matrix.data_ptr(), matrix.stride(0))]
    arguments = np.array(matrices + [index.data_ptr() for index in call.indices], dtype=np.int64)
    lanes = sum(value.lanes for value in call.key.formula.values)
    parts = threads.count_parts(call.num_edges * lanes // _LANES_PER_NANOSECOND, per_thread=1)
    if parts == 1:
        _run_part(compiled(call.key, None), arguments, call.num_edges, call.num_edges, 0, 1)
        return results
    for index, numbers in _by_index(call).items():
        part = replace(call.key, formula=only(call.key.formula, frozenset(numbers)))
        rows = call.num_edges if index is None else max(numbers.values())
        kernel = compiled(part, index)
        threads.launch(_run_part, parts, kernel, arguments, call.num_edges, rows)
    return results


def _by_index(call: FormulaCall) -> dict[int | None, dict[int, int]]:
    """The results that threads can share out together, each with the number of rows that its index may name."""
    groups: dict[int | None, dict[int, int]] = defaultdict(dict)
    for (number, index), (rows, _) in zip(call.key.results, call.shapes, strict=True):
        groups[index][number] = rows
    if None in groups and len(groups) > 1:
        of_edges = groups.pop(None)  # Each edge is one thread's in any group.
        next(iter(groups.values())).update(dict.fromkeys(of_edges, 0))
    return groups


def _run_part(kernel: Any, arguments: np.ndarray, num_edges: int, rows: int, part: int, parts: int) -> None:
    kernel(arguments.ctypes.data, num_edges, rows * part // parts, rows * (part + 1) // parts)
