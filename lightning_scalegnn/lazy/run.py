"""The runner: it computes a node by its plan, whole or in chunks, in memory or offloaded."""

from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.lazy import chunked, saved
from lightning_scalegnn.lazy.capture import INDICES, Capture, capture
from lightning_scalegnn.lazy.graph import Needs, Node, Selected
from lightning_scalegnn.lazy.passes.demand import Want
from lightning_scalegnn.lazy.passes.edges import kernel_of
from lightning_scalegnn.lazy.plan import Plan, Step, plan_for
from lightning_scalegnn.lazy.printing import show
from lightning_scalegnn.lazy.trimming import Trimming
from lightning_scalegnn.ops.executor import Executor


def all_rows(node: Node) -> Tensor:
    if node.value is not None:
        return node.value
    captured = capture(node)
    return _run(_plan(node, captured, Want.ALL), node.executor, captured)


def can_select(node: Node) -> bool:
    """Whether some of its rows are worth computing without the others. After twice, all of them are likely wanted."""
    is_divisible = node.op.needs is not Needs.ALL and not node.is_chunked
    return node.value is None and is_divisible and len(node.selections) < 2


def rows_at(node: Node, indices: Tensor) -> Tensor:
    """The local rows at `indices`, of a node that is yet to be computed. Others may read the same tensor."""
    if node.selections and (rows := node.known_at(indices)) is not None:
        return rows
    captured = capture(node, indices)
    return _run(_plan(node, captured, Want.LISTED), node.executor, captured)


def first_rows(node: Node, count: int) -> Tensor:
    """The first `count` rows of a node that is yet to be computed. They may be a view that others read."""
    rows = node.known_first(count)
    if rows is None:
        captured = capture(node)
        trimming = Trimming(captured, node.executor.saves_launches)
        refused: tuple[int, ...] = ()
        plan = _plan(node, captured, Want.FIRST)
        while (merge := trimming.count_rows(plan, count)) is not None:
            refused += (merge,)
            plan = _plan(node, captured, Want.FIRST, refused)
        rows = _run(plan, node.executor, captured, trimming)
    return rows if rows.size(node.row_dim) == count else rows.narrow(node.row_dim, 0, count)


def _plan(node: Node, captured: Capture, want: Want, refused: tuple[int, ...] = ()) -> Plan:
    modes = node.executor.recomputes, node.executor.saves_launches
    return plan_for(captured.structure, captured.root, len(captured.values), want, *modes, refused)


def _run(plan: Plan, executor: Executor, captured: Capture, trimming: Trimming | None = None) -> Tensor:
    """Each step runs in the modes of the call that recorded it, whatever they are now."""
    if torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled():
        with torch.inference_mode(False), torch._C._DisableAutocast():
            return _run_steps_recording(plan, executor, captured, trimming)
    return _run_steps_recording(plan, executor, captured, trimming)


def _run_steps_recording(plan: Plan, executor: Executor, captured: Capture, trimming: Trimming | None) -> Tensor:
    if executor.grid.run.shown_plans is not None:
        show(plan, executor.grid)
    had_grad = torch.is_grad_enabled()
    try:
        if not plan.records_grad:
            return _run_steps(plan, executor, captured, trimming)
        with saved.HOOKS:  # They also hide the work from a checkpoint, which would not repeat it.
            return _run_steps(plan, executor, captured, trimming)
    finally:
        if torch.is_grad_enabled() != had_grad:
            torch.set_grad_enabled(had_grad)


def _run_steps(plan: Plan, executor: Executor, captured: Capture, trimming: Trimming | None) -> Tensor:
    values = captured.values
    values += [None] * (plan.num_slots - len(values))
    indices = values[INDICES]
    # A node that was fused away would keep its inputs alive until the end.
    nodes = dict(zip(plan.kept, map(captured.nodes.__getitem__, plan.kept), strict=True))
    captured.nodes.clear()
    if trimming is not None:
        for slot, value in trimming.replaced.items():
            values[slot] = value
    for step in plan.steps:
        term = step.term
        if term.records_grad != torch.is_grad_enabled():
            torch.set_grad_enabled(term.records_grad)
        inputs = list(map(values.__getitem__, step.inputs))
        if trimming is not None and term.is_partial:
            if step.output not in trimming.counts:
                continue
            trimming.cut_inputs(step, inputs)
        result = _chained(step, executor, inputs) if step.is_chained else term.op.kernel(executor, term.attrs, *inputs)
        values[step.output] = result
        for slot in step.frees:
            values[slot] = None
        if term.slot is None or isinstance(result, chunked.Chain):
            continue
        node = nodes.pop(term.slot)
        if not term.is_partial:
            node.keep(result)
        elif trimming is not None:
            node.keep_first(result)
        else:
            node.selections += (Selected(indices, result),)
    return values[plan.result]


def _chained(step: Step, executor: Executor, inputs: list[Any]) -> Tensor | chunked.Chain:
    """A row-wise step under a budget. Its result may be left to its user, as a chain."""
    term = step.term
    function, weights = chunked.bound(executor, kernel_of(term), inputs[len(term.rows) :])
    rows = []
    for source, value in zip(term.rows, inputs, strict=False):
        rows.append(value if isinstance(value, chunked.Chain) else chunked.moved(value, source.row_dim, 0))
    chain = chunked.Chain.of(function, rows, weights, term.row_size)
    if step.may_stay_chained and not chain.is_worth_keeping(term.row_size, executor):
        return chain
    return chain.run(executor, term.row_dim)
