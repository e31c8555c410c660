"""Missing cells, categories, times, and integers that float32 cannot hold."""

import re
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pytest

from support.tables import read

NOON = int(datetime(2024, 1, 31, 12, tzinfo=UTC).timestamp()) * 10**6
MIDNIGHT = NOON - 12 * 3600 * 10**6


def table(name, cells):
    ids = [f"n{row}" for row in range(len(cells))]
    if isinstance(cells, pa.Array):
        return {"id": ids, name: cells}
    return f"id;{name}\n" + "".join(f"{id};{cell}\n" for id, cell in zip(ids, cells, strict=True))


@pytest.mark.parametrize(
    "cells",
    [
        *([gap, "2.5", "7"] for gap in ("", "NA", "nan", "#N/A", "null", "-", "?")),
        ["", "2,5", "7"],
        pa.array([None, 2.5, 7]),
    ],
)
def test_a_missing_cell_is_nan(cells, chunks):
    np.testing.assert_array_equal(read(table("f", cells))["x"], [[np.nan], [2.5], [7]])


def test_an_edges_number_may_not_be_missing():
    with pytest.raises(ValueError, match=r"line 3, column 3 \('w'\): an empty cell is not a number"):
        read("id\n1\n", "source,target,w\n1,1,2\n1,1,\n", weight_column="w")


@pytest.mark.parametrize(
    "cells",
    [
        ["gold", "", "Basic", "basic ", "é"],
        ["GOLD", " ", "basic", "BASIC", "e\u0301"],
        ["3.0", "", "10", "10.0", "7"],
        pa.array([3, None, 10, 10, 7]),
        pa.array([3, np.nan, 10, 10, 7]),
    ],
)
def test_categories_are_numbered_in_order_from_one(cells, chunks):
    graph = read(table("plan", cells), categorical_columns=["Plan"])
    assert graph["categories"] == [[2], [0], [1], [1], [3]] and "x" not in graph


@pytest.mark.parametrize(
    ("cells", "time_format", "times"),
    [
        (["964982703", "-5", "+7", "9007199254740993.0"], None, [964982703, -5, 7, 2**53 + 1]),
        (["2024-01-31", "2024-01-31 12:00", "2024/01/31T12:00:00.000001"], None, [MIDNIGHT, NOON, NOON + 1]),
        (["2024-01-31T13:00:00+01:00", "2024-01-31 12:00:00 UTC", "2024-01-31T12:00Z"], None, [NOON] * 3),
        (["31.01.2024 12:00"], "%d.%m.%Y %H:%M", [NOON]),
        (["Jan 31, 2024"], "%b %d, %Y", [MIDNIGHT]),
        (["1706702400.25"], "seconds", [NOON + 250_000]),
        (pa.array([2**62 + 1]), None, [2**62 + 1]),
        (pa.array([20240131]), "%Y%m%d", [MIDNIGHT]),
        (pa.array([date(2024, 1, 31)]), None, [MIDNIGHT]),
        (pa.array([NOON * 1000], pa.timestamp("ns", "Asia/Tokyo")), None, [NOON]),
    ],
)
def test_times_are_kept_exactly(cells, time_format, times, chunks):
    graph = read(table("seen", cells), time_column="seen", time_format=time_format)
    assert graph["time"] == times and "x" not in graph


@pytest.mark.parametrize(
    ("cells", "time_format", "bad"),
    [
        (["2024-01-31", "01/02/2024"], None, "'01/02/2024'"),
        (["2024-01-31", "2024-02-30"], None, "'2024-02-30'"),
        (["2024-01-31", "2024"], None, "'2024'"),
        (["2024-01-31", "2024-01-31T12:00Z"], None, "'2024-01-31T12:00Z'"),
        (["5", "5.5"], None, "'5.5'"),
        (["5", "1.000"], None, "'1.000'"),
        (pa.array([1000, 1001], pa.timestamp("ns")), None, "'1970-01-01 00:00:00.000001001'"),
        (["5", ""], None, "an empty cell"),
        (["1/2/2024", "1/2/24"], "%d/%m/%Y", "'1/2/24'"),
        (pa.array([5, None]), None, "an empty cell"),
        (pa.array([5, 5.5]), None, "5.5"),
    ],
)
def test_a_bad_time_is_refused_with_its_place(cells, time_format, bad, chunks):
    with pytest.raises(ValueError, match=re.escape(f"column 2 ('seen'): {bad} is no time") + ".*--time-format"):
        read(table("seen", cells), time_column="seen", time_format=time_format)


def test_an_edges_time_may_be_named_from_the_end():
    assert read(None, "1 2 5 964982703\n2 3 4 964982704\n", time_column="-1")["edge_time"] == [964982703, 964982704]


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        ("id,t\n1,964982703\n", {}),
        ({"id": [1], "t": [964982703]}, {}),
        ("id,t\n1,964982703\n", {"label_columns": ["t"], "label_type": "number"}),
        ("id\n1\n", {"weight_column": "t"}),
        ("id\n1\n", {"edge_feature_columns": ["t"]}),
    ],
)
def test_an_integer_that_float32_rounds_is_reported(nodes, options):
    read(nodes, "source,target,t\n1,1,964982703\n", notes := [], **options)
    assert sum("'t' has integers that float32 cannot hold: 964982703 becomes 964982720" in note for note in notes) == 1


def test_other_large_numbers_are_not_reported():
    read("id,f\n1,1073741824\n2,16777217.5\n3,1e30\n", notes=(notes := []))
    assert not any("float32" in note for note in notes)


def test_a_first_row_of_numbers_is_not_taken_for_a_header():
    options = {"id_column": "1", "label_columns": ["-1"]}
    with pytest.raises(ValueError, match="Pass `--nodes-header` or `--no-nodes-header`"):
        read("35 0 1 cat\n40 1 0 dog\n", **options)
    graph = read("35 0 1 cat\n40 1 0 dog\n", nodes_header=False, **options)
    assert (graph["ids"], graph["x"], graph["y"]) == ([35, 40], [[0, 1], [1, 0]], [0, 1])
