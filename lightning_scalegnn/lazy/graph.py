"""The recorded graph. A node is data: an op, its inputs and its attributes."""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lightning_scalegnn.ops.edgewise import Ends, Tap
from lightning_scalegnn.ops.executor import Executor

MAX_DEPTH = 64  # The passes recurse, and a chain keeps its inputs alive.
NOBODY: Callable[[], object] = weakref.ref(set())  # a reference whose object is gone

# The nodes that are yet to be computed. Each reference removes itself, where a `WeakSet` would run Python for that.
_WAITING: "set[weakref.ref[Node]]" = set()
_SERIALS = itertools.count()


class Needs(Enum):
    """Which rows of its inputs an op needs for some rows of its result."""

    SAME = auto()
    SOURCES = auto()  # those that its block names. The block is its first operand.
    TARGETS_THEN_SOURCES = auto()  # the block's rows of the first input, and `SOURCES` of the others
    ALL = auto()


@dataclass(frozen=True, eq=False)
class Op:
    """A row of the op table in `ops.py`.

    Attributes:
        kernel: Called as `kernel(executor, attrs, *rows, *operands)`.
        in_own_dims: Whether the kernel needs the rows in the tensor's own row dim. The others take them in any.
        is_view: Whether the result shares the memory of its input.
        is_cheap: Whether, under a budget, computing it again may beat storing it.
        has_ends: Whether its one operand is the `Ends` of some edges.
        at_rows: For an op on a block, the one that computes listed rows. It takes their indices as its last operand.
    """

    name: str
    kernel: Callable[..., Any]
    needs: Needs
    in_own_dims: bool = False
    is_view: bool = False
    is_cheap: bool = False
    passes_gradient: bool = True
    has_ends: bool = False
    at_rows: "Op | None" = None


def never_run(*_: object) -> NoReturn:
    """The kernel of an op that no plan has a step for."""
    raise AssertionError("A pass should have replaced this op.")


KNOWN = Op("input", never_run, Needs.ALL)


class Selected(NamedTuple):
    """Rows of a node that were computed without the others."""

    indices: Tensor | range  # A range is the first rows.
    rows: Tensor


class Node:
    """This rank's rows of a tensor, as the op that gives them. Once it is computed, it lets go of its inputs.

    Args:
        attrs: What the passes may look at. It is part of a plan's key, so it holds no tensor, count or seed.
        rows: The inputs that have rows.
        operands: The other inputs, such as weights, a block or a seed. Nothing may write to them.
        dtype: By default that of the first input. So are `row_shape`, the shape without the rows, and `row_dim`.

    Attributes:
        count: The number of local rows.
        owner: Gives the sharded tensor that the user may hold. While that lives, the node is not fused away, or
            else gets a tap.
        taps: One for each program that has computed its rows along the way.
        users: The nodes that were recorded on this one.
        slices: Each gives a link to a slice of it, while that lives.
        is_aliased: Whether it is a view, or has one.
        is_chunked: Whether it follows from a gather that was waiting when this node was recorded.
        scattered_by: Likewise the index of a scatter.

    `is_message`, `is_reduced` and `widest` follow from the recorded program alone, whatever this rank has computed.
    Only they may lead to a choice between collectives.

        is_message: Whether it follows from a gather, row by row.
        is_reduced: Whether it follows from a scatter, row by row.
        widest: For a message, the values of a row in the widest step since the gather.
    """

    rows: tuple["Node", ...] = ()
    value: Tensor | None = None
    selections: tuple[Selected, ...] = ()
    taps: tuple[Tap, ...] = ()
    slices: tuple[Callable[[], Any], ...] = ()
    first_version = 0  # of `value`
    first_history: object = None  # the `grad_fn` of `value`, if some rows were computed before it, or tapped
    owner: Callable[[], object] = NOBODY
    depth = 0
    records_grad = False
    is_aliased = False
    is_chunked = False
    scattered_by: Ends | None = None
    is_message = False
    is_reduced = False
    widest = 0
    _reference: "weakref.ref[Node] | None" = None

    def __init__(
        self,
        op: Op,
        attrs: Hashable,
        rows: tuple["Node", ...],
        operands: tuple[Any, ...] = (),
        dtype: torch.dtype | None = None,
        row_shape: tuple[int, ...] | None = None,
        row_dim: int | None = None,
    ) -> None:
        first = rows[0]
        self.op = op
        self.attrs = attrs
        self.rows = rows
        self.operands = operands
        self.executor: Executor = first.executor
        self.count: int = first.count
        self.dtype: torch.dtype = first.dtype if dtype is None else dtype
        self.row_shape: tuple[int, ...] = first.row_shape if row_shape is None else row_shape
        self.row_dim: int = first.row_dim if row_dim is None else row_dim
        self.records_grad = torch.is_grad_enabled()
        self.serial = next(_SERIALS)
        self.users: list[weakref.ref[Node]] = []
        self._reference = weakref.ref(self, _WAITING.discard)
        _WAITING.add(self._reference)
        depth = 0
        for source in rows:
            if source.value is None:
                source.users.append(self._reference)
                if source.depth > depth:
                    depth = source.depth
            if source.is_message or source.is_reduced:
                self._follow(source)
        self.depth = depth + 1

    def _follow(self, source: "Node") -> None:
        self.take_marks(source)
        if source.value is None:
            self.is_chunked = self.is_chunked or source.is_chunked
            self.scattered_by = self.scattered_by or source.scattered_by

    def take_marks(self, source: "Node") -> None:
        """Note that its values follow from those of `source`, row by row."""
        self.is_reduced = self.is_reduced or source.is_reduced
        if source.is_message:
            self.is_message = True
            self.widest = max(self.widest, source.widest, math.prod(self.row_shape))

    @property
    def writes(self) -> int:
        """How often its value was written to."""
        return 0 if self.value is None else self.value._version - self.first_version

    def is_untouched(self) -> bool:
        """Whether nothing has its memory or any of its rows, so that a write to it can be just a new node."""
        is_unseen = self.value is None and not self.selections and not self.is_aliased
        return is_unseen and self.records_grad == torch.is_grad_enabled()

    def selections_with_gradient(self) -> list[Selected]:
        """Those whose gradients are part of the value's. That ends with a write that autograd records."""
        if not self.selections or self._has_new_history():
            return []
        return [selected for selected in self.selections if selected.rows.requires_grad]

    def taps_with_gradient(self) -> tuple[Tap, ...]:
        """Likewise."""
        return () if not self.taps or self._has_new_history() else self.taps

    def _has_new_history(self) -> bool:
        return self.value is not None and self.value.grad_fn is not self.first_history

    def waiting_users(self) -> list["Node"]:
        users = [reference() for reference in self.users]
        return [user for user in users if user is not None and user.rows]

    def keep(self, value: Tensor) -> None:
        self.value = value
        self.first_version = value._version
        if self.selections or self.taps:
            self.first_history = value.grad_fn
        self.replace_op(self.op, None, ())

    def keep_first(self, rows: Tensor) -> None:
        count = rows.size(self.row_dim)
        if count == self.count:
            self.keep(rows)
        else:
            self.selections += (Selected(range(count), rows),)

    def known_first(self, count: int) -> Tensor | None:
        """At least so many of the first rows, if they have been computed."""
        for indices, rows in self.selections:
            if isinstance(indices, range) and len(indices) >= count:
                return rows
        return None

    def known_at(self, indices: Tensor | None) -> Tensor | None:
        for selected in self.selections:
            if selected.indices is indices:
                return selected.rows
        return None

    def replace_op(self, op: Op, attrs: Hashable, operands: tuple[Any, ...]) -> None:
        """Become an op that reads no other node."""
        self.op = op
        self.attrs = attrs
        self.rows = ()
        self.operands = operands
        self.depth = 0
        self.is_chunked = False
        self.scattered_by = None
        _WAITING.discard(self._reference)


def known(executor: Executor, value: Tensor, row_dim: int = 0) -> Node:
    """A node for rows that exist already."""
    node = Node.__new__(Node)
    shape = value.shape
    node.op = KNOWN
    node.executor = executor
    node.value = value
    node.dtype = value.dtype
    node.row_dim = row_dim
    node.count = shape[row_dim]
    node.row_shape = shape[:row_dim] + shape[row_dim + 1 :]
    return node


def without_rows(op: Op, attrs: Hashable, operands: tuple[Any, ...], like: Node, count: int) -> Node:
    """A node that reads no other, with `count` rows that are like those of another."""
    node = Node.__new__(Node)
    node.executor = like.executor
    node.dtype = like.dtype
    node.row_dim = like.row_dim
    node.row_shape = like.row_shape
    node.count = count
    node.records_grad = torch.is_grad_enabled()
    node.serial = next(_SERIALS)
    node.users = []
    node.replace_op(op, attrs, operands)
    return node


def waiting() -> list[Node]:
    """The nodes that have inputs and are yet to be computed, the oldest first."""
    nodes = [reference() for reference in _WAITING.copy()]
    return sorted([node for node in nodes if node is not None], key=attrgetter("serial"))


def next_serial() -> int:
    """A number above that of every node so far."""
    return next(_SERIALS)


def has_gradient(node: Node) -> bool:
    """What `requires_grad` of its value will be."""
    unvisited = [node]
    seen = {node}
    while unvisited:
        node = unvisited.pop()
        if node.value is not None:
            if node.value.requires_grad:
                return True
        elif node.records_grad and node.op.passes_gradient and node.dtype.is_floating_point:
            if any(isinstance(operand, Tensor) and operand.requires_grad for operand in node.operands):
                return True
            unvisited.extend(set(node.rows) - seen)
            seen.update(node.rows)
    return False
