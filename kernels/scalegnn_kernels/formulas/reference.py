"""A formula in plain torch, on a bounded run of edges at a time."""

import torch
from torch import Tensor

from scalegnn_kernels.formulas.call import FormulaCall

_GATHER_LIMIT = 1 << 26  # elements, in all of a run's values


def evaluate_in_torch(like: Tensor, _: str, call: FormulaCall) -> list[Tensor]:
    results = call.new_results(like.device)
    lanes = sum(value.lanes for value in call.key.formula.values)
    step = max(1, _GATHER_LIMIT // lanes)
    for start in range(0, call.num_edges, step):
        edges = slice(start, min(start + step, call.num_edges))
        _store(call, edges, _values(call, edges, like), results)
    return results


def _values(call: FormulaCall, edges: slice, like: Tensor) -> list[Tensor]:
    rows = {}
    for (number, index), operand in zip(call.key.operands, call.operands, strict=True):
        rows[number] = operand[edges] if index is None else operand.index_select(0, call.indices[index][edges])
    values: list[Tensor] = []
    for value in call.key.formula.values:
        inputs = [values[number] for number in value.inputs]
        if value.operator == "load":
            assert value.columns is not None
            values.append(rows[value.columns.tensor][:, value.columns.as_slice()])
        elif value.operator == "sum":
            values.append(inputs[0].sum(1, keepdim=True))
        elif inputs:
            values.append(getattr(torch, value.operator)(*inputs))
        else:
            values.append(like.new_full((1, value.lanes), value.constant))
    return values


def _store(call: FormulaCall, edges: slice, values: list[Tensor], results: list[Tensor]) -> None:
    for (number, index), result in zip(call.key.results, results, strict=True):
        rows = result.new_zeros(edges.stop - edges.start, result.size(1))
        for columns, value in call.key.formula.stores:
            if columns.tensor == number:
                rows[:, columns.as_slice()] += values[value]
        if index is None:
            result[edges] = rows
        else:
            result.index_add_(0, call.indices[index][edges], rows)
