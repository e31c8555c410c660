"""What a kernel computes for one edge, as data, and the gradient of that."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

CACHED = 512  # formulas, and kernels

# A "zero" is a load from an operand that holds only zeros. It has a gradient, and is never read.
Operator = Literal["load", "zero", "constant", "add", "mul", "div", "exp", "sigmoid", "sum"]


class Lanes(NamedTuple):
    """Evenly spaced columns of one operand's or result's row, one for each lane."""

    tensor: int
    start: int
    stride: int
    lanes: int

    def as_slice(self) -> slice:
        return slice(self.start, self.start + (self.lanes - 1) * self.stride + 1, self.stride)


class Value(NamedTuple):
    """A vector for each edge. One with a single lane is broadcast, and a "sum" adds up its input's lanes."""

    operator: Operator
    lanes: int
    inputs: tuple[int, ...] = ()  # the numbers of earlier values
    columns: Lanes | None = None
    constant: float = 0.0


class Addend(NamedTuple):
    """A value that is added to some columns of a result."""

    columns: Lanes
    value: int


@dataclass(frozen=True, eq=False)
class Formula:
    """Equal formulas are one object, which `Builder` sees to."""

    values: tuple[Value, ...]
    stores: tuple[Addend, ...]

    @cached_property
    def operands(self) -> frozenset[int]:
        """Those that it reads."""
        return frozenset(value.columns.tensor for value in self.values if value.columns and value.operator == "load")

    @cached_property
    def written(self) -> dict[int, Counter[int]]:
        """For each result, how many stores each column gets."""
        counts: dict[int, Counter[int]] = defaultdict(Counter)
        for columns, _ in self.stores:
            counts[columns.tensor].update(columns.start + lane * columns.stride for lane in range(columns.lanes))
        return dict(counts)

    @cached_property
    def overlapping(self) -> frozenset[int]:
        """The results of which some column gets several stores."""
        return frozenset(result for result, counts in self.written.items() if max(counts.values()) > 1)


class Builder:
    """Makes each distinct value once."""

    def __init__(self, values: Iterable[Value] = ()) -> None:
        self.values = list(values)
        self._numbers = {value: number for number, value in enumerate(self.values)}

    def load(self, columns: Lanes, is_zero: bool = False) -> int:
        return self._number(Value("zero" if is_zero else "load", columns.lanes, columns=columns))

    def constant(self, constant: float) -> int:
        return self._number(Value("constant", 1, constant=float(constant)))

    def combine(self, operator: Operator, *inputs: int) -> int:
        lanes = max(self.values[number].lanes for number in inputs)
        return self._number(Value(operator, lanes, inputs if operator == "div" else tuple(sorted(inputs))))

    def total(self, numbers: Iterable[int]) -> int:
        total, *others = numbers
        for other in others:
            total = self.combine("add", total, other)
        return total

    def sum_of_lanes(self, number: int, lanes: int) -> int:
        """Of a value that has so many lanes, or is broadcast to them."""
        if lanes == 1:
            return number
        if self.values[number].lanes == 1:
            return self.combine("mul", number, self.constant(lanes))
        return self._number(Value("sum", 1, (number,)))

    def formula(self, stores: Iterable[Addend]) -> Formula:
        """It has only the values that the stores need."""
        stores = list(stores)
        needed = {store.value for store in stores}
        for number in reversed(range(len(self.values))):
            if number in needed:
                needed.update(self.values[number].inputs)
        new = {old: number for number, old in enumerate(sorted(needed))}
        values = [self.values[old]._replace(inputs=tuple(map(new.__getitem__, self.values[old].inputs))) for old in new]
        return _shared(tuple(values), tuple(Addend(columns, new[value]) for columns, value in stores))

    def _number(self, value: Value) -> int:
        if value not in self._numbers:
            self._numbers[value] = len(self.values)
            self.values.append(value)
        return self._numbers[value]


_shared = lru_cache(CACHED)(Formula)


@lru_cache(CACHED)
def only(formula: Formula, results: frozenset[int]) -> Formula:
    """The part that computes these results."""
    return Builder(formula.values).formula(store for store in formula.stores if store.columns.tensor in results)


@lru_cache(CACHED)
def gradient_of(formula: Formula, needed: tuple[bool, ...], given: tuple[bool, ...]) -> Formula:
    """From the operands, and then the results' gradients, to the operands' gradients.

    Args:
        needed: For each operand, whether its gradient is.
        given: For each result, whether it has a gradient.
    """
    gradients = _Gradients(formula)
    for columns, value in formula.stores:
        if given[columns.tensor]:
            upstream = gradients.builder.load(columns._replace(tensor=len(needed) + columns.tensor))
            gradients.add(value, upstream, columns.lanes)
    return gradients.of_operands([number for number, is_needed in enumerate(needed) if is_needed])


class _Gradients:
    """Reverse mode on a formula's values."""

    def __init__(self, formula: Formula) -> None:
        self.builder = Builder(formula.values)
        self._values = formula.values
        # By value, and by the lanes of the user that each term comes from. Terms are added before their lanes are.
        self._terms: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))

    def add(self, number: int, term: int, lanes: int) -> None:
        self._terms[number][lanes].append(term)

    def of_operands(self, operands: Collection[int]) -> Formula:
        stores = []
        for number, value in reversed(list(enumerate(self._values))):
            if number not in self._terms:
                continue
            gradient = self._total(number)
            if value.columns is not None and value.columns.tensor in operands:
                stores.append(Addend(value.columns, gradient))
            self._pass_on(number, gradient)
        return self.builder.formula(sorted(stores))

    def _total(self, number: int) -> int:
        totals = []
        for lanes, terms in self._terms[number].items():
            total = self.builder.total(terms)
            totals.append(self.builder.sum_of_lanes(total, lanes) if self._values[number].lanes == 1 else total)
        return self.builder.total(totals)

    def _pass_on(self, number: int, gradient: int) -> None:
        operator, lanes, inputs, _, _ = self._values[number]
        combine = self.builder.combine
        if operator == "sum":
            self.add(inputs[0], gradient, self._values[inputs[0]].lanes)
        elif operator == "add":
            self.add(inputs[0], gradient, lanes)
            self.add(inputs[1], gradient, lanes)
        elif operator == "mul":
            self.add(inputs[0], combine("mul", gradient, inputs[1]), lanes)
            self.add(inputs[1], combine("mul", gradient, inputs[0]), lanes)
        elif operator == "exp":
            self.add(inputs[0], combine("mul", gradient, number), lanes)
        elif operator == "sigmoid":
            rest = combine("add", self.builder.constant(1), combine("mul", number, self.builder.constant(-1)))
            self.add(inputs[0], combine("mul", gradient, combine("mul", number, rest)), lanes)
        elif operator == "div":
            self.add(inputs[0], combine("div", gradient, inputs[1]), lanes)
            negated = combine("mul", gradient, self.builder.constant(-1))
            self.add(inputs[1], combine("mul", negated, combine("div", number, inputs[1])), lanes)
