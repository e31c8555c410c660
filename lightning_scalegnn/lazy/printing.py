"""Prints each of a run's plans once, under `SCALEGNN_PLAN=1`."""

from lightning_scalegnn.comm import Grid
from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.chunked import Body, Read
from lightning_scalegnn.lazy.graph import Op
from lightning_scalegnn.lazy.passes.demand import Want
from lightning_scalegnn.lazy.plan import Plan
from lightning_scalegnn.lazy.terms import Term
from lightning_scalegnn.ops.edgewise import CHUNK, Access
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.units import format_bytes

_ROWS = {Want.ALL: "all rows", Want.LISTED: "the listed rows", Want.FIRST: "the first rows"}
_ACCESS = {Access.EDGES: "the edges' rows", Access.TARGETS: "the targets' rows"}
_LEFT_OUT = (ops.WEIGHT_COLUMNS, ops.WEIGHT_ROWS, ops.NEW_TAP)
_NAMED_BY_ATTRS = (ops.ROW_PASS, ops.CAST, ops.SOFTMAX, ops.TORCH, ops.EXTREMES, ops.ATTENTION, ops.REDUCE, ops.FORMULA)


def show(plan: Plan, grid: Grid) -> None:
    """Print the plan on rank 0 if it is new to this run, with what that rank has sent since the step's last one."""
    shown = grid.run.shown_plans
    assert shown is not None
    sent = grid.world.ledger.bytes_sent - shown.bytes_sent
    shown.bytes_sent = grid.world.ledger.bytes_sent.copy()
    if plan in shown.plans or grid.world.rank != 0:
        return
    shown.plans.add(plan)
    lines = [f"Plan {len(shown.plans)}, for {_ROWS[plan.want]}, at {callsite()}"]
    if sent:
        axes = [f"{format_bytes(count)} along {axis}" for axis, count in sorted(sent.items())]
        lines.append(f"sent before it: {', '.join(axes)}")
    print("\n  ".join(lines + describe(plan)), flush=True)


def describe(plan: Plan) -> list[str]:
    """A line for each step. Inputs are named `a`, and results `t`; operands such as weights are left out."""
    names: dict[Term, str] = {}
    inputs: list[Term] = []

    def name_of(term: Term) -> str:
        if term not in names:
            inputs.append(term)
            names[term] = f"a{len(inputs)}"
        return names[term]

    lines = []
    steps = [step for step in plan.steps if step.term.op not in _LEFT_OUT]
    for number, step in enumerate(steps, 1):
        term = step.term
        names[term] = f"t{number}"
        if term.op is ops.PROGRAM:
            lines.append(f"t{number} = {term.op.name}:")
            sources = {each.input: term.rows[each.input] for each in term.attrs.steps if isinstance(each, Read)}
            read = {at: "a tap" if source.op is ops.NEW_TAP else name_of(source) for at, source in sources.items()}
            lines += _program(term.attrs, read)
        elif term.op is ops.RESULT:
            lines.append(f"t{number} = result {term.attrs + 1} of {name_of(term.operands[0])}")
        else:
            notes = [f"only {_ROWS[plan.want]}"] if term.is_partial else []
            if step.is_chained:
                notes.append("in chunks")
            call = _call(term.op, term.attrs, [name_of(source) for source in term.rows])
            lines.append(", ".join([f"t{number} = {call}", *notes]))
    return lines


def _program(body: Body, read: dict[int, str]) -> list[str]:
    lines = []
    for number, step in enumerate(body.steps):
        if isinstance(step, Read):
            rows = _ACCESS[step.access] if isinstance(step.access, Access) else "a row for each edge"
            what = f"{rows} of {read[step.input]}"
        else:
            inputs = [f"e{source + 1}" for source in step.rows if source != CHUNK]
            what = _call(step.kernel.op, step.kernel.attrs, inputs)
        lines.append(f"    e{number + 1} = {what}")
    return lines


def _call(op: Op, attrs: object, inputs: list[str]) -> str:
    details = f" [{attrs}]" if op in _NAMED_BY_ATTRS else ""
    return f"{op.name}{details} ({', '.join(inputs)})"
