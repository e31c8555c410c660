"""Checks the graph's times against each other, and the seeds' times against the graph's."""

from datetime import date, datetime
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, Kind, edge_sets, ends, stores
from lightning_scalegnn.graph.lookup import Probe, look_up
from lightning_scalegnn.graph.stored import StoredGraph
from lightning_scalegnn.graph.times import DATES, ZONED, Span, date_type, parsed_dates
from lightning_scalegnn.graph.validation import host_tensor
from lightning_scalegnn.sampling.expansion import Neighbourhood
from lightning_scalegnn.sampling.relations import derived, times_name
from lightning_scalegnn.sampling.reverses import is_reverse, leading_back

_FROM_TABLES = ("time", "edge_time", "edge_label_time")
_ONE_UNIT = "For tables, `scalegnn convert --time-format seconds` reads Unix times as dates."


class _Column(NamedTuple):
    """The times of one type. `unit` is what a store recorded."""

    label: str
    kind: Kind
    times: Tensor
    span: Span | None
    unit: str | None


def check_times(graph: AnyGraph, shape: Neighbourhood) -> None:
    """Refuse times that would let later events into a batch."""
    assert shape.time_attr is not None
    for one, two in combinations(_columns(graph, shape.time_attr), 2):
        if one.span and two.span and one.span.is_apart_from(two.span):
            raise ValueError(
                f"`time_attr={shape.time_attr!r}` obeys both {one.label}, which holds {one.span}, and {two.label}, "
                f"which holds {two.span}. Those cannot be in one unit. Give them the same, or rename the one that "
                f"is no time. {_ONE_UNIT}"
            )
    edges = edge_sets(graph)
    timed = {key: name for key, own in edges.items() if (name := times_name(own, shape.time_attr, Kind.EDGE))}
    for edge_type, name in timed.items():
        _check_added_reverses(edges[edge_type], edge_type, name)
        for other in leading_back(graph, edge_type):
            if other not in timed and any(shape.fan_outs[other]) and is_reverse(graph, other, edge_type):
                raise ValueError(
                    f"The edges of type {other} are the reverses of {edge_type}, but have no times, so they would "
                    f"show every seed the future. Give them `{name}` too, or fan-outs of 0."
                )


def _check_added_reverses(edges: Graph, edge_type: EdgeKey, name: str) -> None:
    """A conversion that did not know these as times took a later answer for an event's reverse."""
    source, target = ends(edge_type)
    if not isinstance(edges, StoredGraph) or source != target or not edges.store.summary["added_edges"]:
        return

    def is_mirrored() -> bool:
        probe = Probe.of(edges)
        there, back = look_up(edges, probe, name), look_up(edges, probe.flipped(), name)
        return torch.equal(there.least, back.least) and torch.equal(there.greatest, back.greatest)

    if not derived(edges, "is mirrored", name, is_mirrored):
        raise ValueError(
            f"The store was made undirected, but some edges{f' of type {edge_type}' if edge_type else ''} have no "
            f"reverse with their own `{name}`. Convert the graph again, with the times in `--time-column` or under "
            "the name `edge_time`."
        )


def seed_times(graph: AnyGraph, time_attr: str, option: str, given: Any) -> Tensor:
    """The value of `option`, such as `input_train_time`, as int64 in the unit of the graph's times."""
    columns = _columns(graph, time_attr)
    dates = _as_dates(option, given)
    if dates is not None:
        if any(column.unit != DATES for column in columns):
            raise ValueError(
                f"`{option}` holds dates, but the graph's times are integers of no known unit, such as "
                f"{_span(columns) or 0}. Pass integers in that unit, or convert tables of dates again. {_ONE_UNIT}"
            )
        return dates
    try:
        times = host_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"`{option}` is {given!r:.60}, but must list dates, or integers in the unit of `{time_attr}`."
        ) from error
    if times.numel():  # torch makes floats of an empty list.
        require_whole(f"`{option}`", times)
    times = times.to(torch.long, copy=True)
    _check_unit(f"`{option}`", times.reshape(-1), columns)
    return times


def check_pair_times(graph: AnyGraph, time_attr: str, pairs: Graph, name: str) -> None:
    require_whole(f"`{name}`", pairs.attributes[name].value)
    _check_unit(f"`{name}`", pairs.attributes[name].value.reshape(-1), _columns(graph, time_attr))


def check_own_times(graph: AnyGraph, time_attr: str, nodes: Graph, name: str, option: str) -> None:
    """For seeds that take their nodes' times, which decide which edges they see. `option` could give others."""
    own = Span.of(nodes.attributes[name].value.reshape(-1))
    edges = _span([column for column in _columns(graph, time_attr) if column.kind is Kind.EDGE])
    if own and edges and not _means_never(own.last) and Span(own.last, own.last).is_far_beyond(edges):
        raise ValueError(
            f"The seeds' `{name}` holds {own}, which must be in another unit: the edges' times are {edges}. Give them "
            f"the same, or pass the seeds' times as `{option}`."
        )


def require_whole(what: str, times: Tensor) -> None:
    if times.dtype not in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        raise TypeError(
            f"{what} has dtype {times.dtype}, but times must be integers, such as seconds. Convert the original values "
            "with `.long()`: float32 cannot tell today's seconds apart."
        )


def _columns(graph: AnyGraph, time_attr: str) -> list[_Column]:
    columns = []
    for key, own in stores(graph).items():
        for kind in (Kind.NODE, Kind.EDGE):
            if (name := times_name(own, time_attr, kind)) is None:
                continue
            label = f"`{name}` of {key!r}" if key else f"`{name}`"
            times = own.tensor(name)
            if times is None or times.shape[1:].numel() != 1:
                raise ValueError(
                    f"`time_attr={time_attr!r}` also obeys {label}, which must then be a tensor with one integer for "
                    f"each {kind.value}. Make it one, or rename it."
                )
            require_whole(label, times)
            unit = own.conversion.time_unit if name in _FROM_TABLES else None
            span = Span.of(times.reshape(-1))
            if span is None and unit == DATES:  # All are before 1970.
                span = Span.of(-times.reshape(-1))
            columns.append(_Column(label, kind, times, span, unit))
    return columns


def _span(columns: list[_Column]) -> Span | None:
    spans = [column.span for column in columns if column.span]
    return Span(min(span.first for span in spans), max(span.last for span in spans)) if spans else None


def _check_unit(what: str, times: Tensor, columns: list[_Column]) -> None:
    """Judged by the latest of `times`."""
    span = _span(columns)
    if span is None or len(times) == 0:
        return
    latest = int(times.max())
    if _means_never(latest) and latest > span.last:
        earlier = times[times < latest]
        if len(earlier) == 0:
            return
        latest = int(earlier.max())
    are_dates = all(column.unit == DATES for column in columns)
    own = Span(abs(latest), abs(latest))
    if are_dates:  # In any coarser unit they would all fall into the first days of 1970, wherever the graph's begin.
        is_wrong = own.dwarfs(span) or Span(span.last, span.last).dwarfs(own)
    elif latest > 0:
        sees_nothing = span.is_far_beyond(own) and all(bool((column.times > latest).all()) for column in columns)
        is_wrong = own.is_far_beyond(span) or span.dwarfs(own) or sees_nothing
    else:
        is_wrong = own.dwarfs(span)
    if not is_wrong:
        return
    if are_dates:
        found = f"in {DATES}, and of the size {span}"
        fix = "Pass the dates themselves, as `datetime64`, `datetime` or ISO text."
    else:
        found = str(span)
        fix = f"Give it the unit of the graph's. A time of {2**63 - 1} sees everything."
    raise ValueError(f"{what} holds {latest:,}, which must be in another unit: the graph's times are {found}. {fix}")


def _means_never(time: int) -> bool:
    """Whether it is a round number such as 10**18 or 2**63 - 1, as one writes for 'after everything'."""
    return any(str(number).rstrip("0") == "1" or number.bit_count() == 1 for number in (time, time + 1))


def _as_dates(option: str, given: Any) -> Tensor | None:
    """In microseconds since 1970, rounded down. `None` if `given` holds no dates."""
    if isinstance(given, Tensor):
        return None
    try:
        cells = _as_arrow(given)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        return None
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    if not (is_text or pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)):
        return None
    if cells.null_count:
        raise ValueError(f"`{option}` has no date at position {pc.index(cells.is_null(), True)}. Give each seed one.")
    if is_text:
        try:
            cells = parsed_dates(cells, date_type(cells[0].as_py()))
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"`{option}` must hold ISO dates, such as 2024-01-31 12:30, all with a zone or all without. {error}"
            ) from None
    if pa.types.is_timestamp(cells.type) and cells.type.unit == "ns":
        return torch.tensor(cells.cast(pa.int64()).to_numpy()) // 1000
    return torch.tensor(cells.cast(ZONED).cast(pa.int64()).to_numpy())


def _as_arrow(given: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return given
    array = np.asarray(given)
    if array.dtype == object:  # After a `date`, Arrow would drop the hours and the zone of each `datetime`.
        return pa.array(
            [datetime(each.year, each.month, each.day) if type(each) is date else each for each in array],
            from_pandas=True,
        )
    return pa.array(array.astype("datetime64[us]") if array.dtype.kind == "M" else array)
