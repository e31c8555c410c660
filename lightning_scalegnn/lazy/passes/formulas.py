"""Finds the parts of a program on edges that are only arithmetic. Each becomes one step, for a generated kernel."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.chunked import Body, Compute, Kernel, Read, Region
from lightning_scalegnn.lazy.kernels import Arithmetic
from lightning_scalegnn.ops.edgewise import CHUNK, Access


def with_formulas(body: Body) -> Body:
    """A part needs a product of two tensors. Sums and views alone are as fast in torch."""
    steps = list(body.steps)
    roots = _roots(body)
    for root in roots:
        members = _members(body, root, roots)
        if any(step.arithmetic is Arithmetic.PRODUCT for step in members.values()):
            steps[root] = _as_one_step(body, members, root)
    return _pruned(body._replace(steps=tuple(steps)))


def _arithmetic_step(body: Body, number: int) -> Compute | None:
    step = None if number == CHUNK else body.steps[number]
    return step if isinstance(step, Compute) and step.arithmetic is not None else None


def _roots(body: Body) -> set[int]:
    """The arithmetic steps whose result must be a tensor."""
    users: dict[int, list[Compute]] = defaultdict(list)
    for user in body.steps:
        if isinstance(user, Compute):
            for source in user.rows:
                users[source].append(user)
    roots = set()
    for number in range(len(body.steps)):
        if (step := _arithmetic_step(body, number)) is None:
            continue
        can_join_users = all(user.arithmetic and user.has_gradient == step.has_gradient for user in users[number])
        if number in body.outputs or step.kernel.op is ops.REDUCE or not can_join_users:
            roots.add(number)
    return roots


def _members(body: Body, root: int, roots: Collection[int]) -> dict[int, Compute]:
    """By number, in order: `root`, and the arithmetic that leads to it from tensors."""
    members = {}
    needed = {root}
    for number in reversed(range(root + 1)):
        step = _arithmetic_step(body, number)
        if step is not None and number in needed and (number == root or number not in roots):
            members[number] = step
            needed.update(step.rows)
    return dict(reversed(members.items()))


def _as_one_step(body: Body, members: dict[int, Compute], root: int) -> Compute:
    """Its rows are the chunk and the tensors that the members read, and its operands are theirs."""
    accesses = {}
    for step in members.values():
        access = Access.TARGETS if step.kernel.op is ops.SPREAD else Access.EDGES
        accesses.update({source: access for source in step.rows if source != CHUNK and source not in members})
    operands = list(dict.fromkeys(operand for step in members.values() for operand in step.operands))
    numbers = _renumbering([*accesses, *members])
    steps: list[Read | Compute] = [Read(numbers[source], 0, access) for source, access in accesses.items()]
    for step in members.values():
        kernel = step.kernel._replace(op=ops.ROW_PASS_IN_TORCH) if step.kernel.op is ops.ROW_PASS else step.kernel
        rows = tuple(numbers[source] for source in step.rows)
        own = tuple(len(accesses) + operands.index(operand) for operand in step.operands)
        steps.append(step._replace(kernel=kernel, rows=rows, operands=own, has_gradient=True))
    last = members[root]
    widest = max(body.steps[number].width for number in (*accesses, *members))
    region = Region(tuple(steps), widest, last.kernel.op is ops.REDUCE)
    return Compute(Kernel(ops.FORMULA, region), (CHUNK, *accesses), tuple(operands), last.has_gradient, last.width)


def _pruned(body: Body) -> Body:
    needed = set(body.outputs)
    for number, step in reversed(list(enumerate(body.steps))):
        if number in needed and isinstance(step, Compute):
            needed.update(step.rows)
    kept = sorted(needed - {CHUNK})
    numbers = _renumbering(kept)
    steps = [body.steps[number] for number in kept]
    steps = [
        each._replace(rows=tuple(map(numbers.__getitem__, each.rows))) if isinstance(each, Compute) else each
        for each in steps
    ]
    return body._replace(steps=tuple(steps), outputs=tuple(numbers[output] for output in body.outputs))


def _renumbering(old: Iterable[int]) -> dict[int, int]:
    return {CHUNK: CHUNK} | {number: new for new, number in enumerate(old)}


def kept_width(body: Body) -> float:
    """The values of an edge that autograd may keep if the program runs whole. It is 0 only if it has just formulas."""
    computed = [step for step in body.steps if isinstance(step, Compute)]
    if not computed:
        return float("inf")  # A gather alone has nothing to keep or to spare.
    others = [step for step in computed if step.kernel.op is not ops.FORMULA]
    inner = {source for step in computed for source in step.rows} - {CHUNK}
    read_by_others = {source for step in others for source in step.rows}
    width = 0
    for number in inner:
        step = body.steps[number]
        is_gathered = isinstance(step, Read) and not isinstance(step.access, Access)
        if (isinstance(step, Compute) and step.kernel.op is not ops.TAP) or (is_gathered and number in read_by_others):
            width += step.width
    return max(width, 1) if others else width
