"""Tables of events: their times are in one unit, and each event keeps its history and gets its own reverse."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.cli import convert
from lightning_scalegnn.graph.store import Store, format
from lightning_scalegnn.graph.times import DATES, NUMBERS
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.writer import write_store
from support import DATA
from support.graphs import BUYS
from support.tables import read

SECONDS = 1_710_460_800  # 2024-03-15
TIMES = st.sampled_from([-(2**62), -3, 0, 1, 2, 256])
EVENTS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), TIMES), min_size=1, max_size=14)


def converted(folder, flags, **tables):
    for name, text in tables.items():
        (folder / name).write_text(text)
    convert.main(f"{folder}/store --quiet {flags.replace('@', f'{folder}/')}".split())
    return folder / "store"


def whole(store):
    return next(iter(ScaleGNNDataModule(store, allow_known_pairs=True).predict_dataloader()))


def events_in(edges):
    return Counter(zip(*edges.edge_index.tolist(), edges.edge_time.reshape(-1).tolist(), strict=True))


def two_tables(of_node, of_edge, **options):
    return read(f"id,t\na,{of_node}\n", f"source,target,t\na,a,{of_edge}\n", time_column="t", **options)


@pytest.mark.parametrize(
    ("of_node", "of_edge", "message"),
    [
        ("2024-03-15", SECONDS, r"edges, line 2.*a number of no known unit, but .*nodes, line 2.* holds a date"),
        (SECONDS, "2024-03-15", "is a date, but"),
        (SECONDS * 1000, SECONDS, "looks like seconds, but .* like milliseconds"),
        (2024, SECONDS, "2,024 in one table and 1,710,460,800 in another"),
    ],
)
def test_tables_in_two_units_are_refused(of_node, of_edge, message):
    with pytest.raises(ValueError, match=f"{message}.*--time-format seconds"):
        two_tables(of_node, of_edge)


def test_one_table_in_two_units_is_refused(chunks):
    with pytest.raises(ValueError, match=r"line 4.*looks like milliseconds"):
        read(None, f"source,target,t\na,b,{SECONDS}\na,b,0\na,b,{SECONDS}000\n", time_column="t")
    parts = [{"source": ["a"], "target": ["b"], "t": [SECONDS]}, "source,target,t\na,b,2024-03-15\n"]
    with pytest.raises(ValueError, match="is a date, but"):
        read(None, parts, time_column="t")


@pytest.mark.parametrize(("unit", "zeros"), [("seconds", 0), ("milliseconds", 3), ("nanoseconds", 9)])
def test_unix_times_of_a_named_unit_go_with_dates(unit, zeros):
    graph = two_tables("2024-03-15", SECONDS * 10**zeros, time_format=unit)
    assert graph["time"] == graph["edge_time"] == [SECONDS * 10**6]


def test_a_named_unit_that_cannot_be_meant_is_refused():
    with pytest.raises(ValueError, match="after the year 9999 in seconds"):
        two_tables("2024-03-15", SECONDS * 1000, time_format="seconds")


def test_edges_whose_times_have_another_name_are_refused():
    with pytest.raises(ValueError, match="no column 'joined' for `--time-column`, but 'created_at' seems"):
        read("id,joined\na,1\n", "source,target,created_at\na,a,2\n", time_column="joined")


@pytest.mark.parametrize(("time", "unit"), [("2024-03-15", DATES), ("7", NUMBERS)])
def test_a_store_records_what_its_times_count(time, unit, tmp_path, capsys):
    store = Store(converted(tmp_path, "--edges user,buys,item=@e --time-column t --undirected", e=f"u,i,t\n0,0,{time}"))
    assert [part.conversion.time_unit for part in store.relations.values()] == [unit, unit]
    assert store.manifest["version"] == 4 and f"Times       {unit}" in capsys.readouterr().out


def test_a_store_of_version_4_opens_as_it_was_written():
    store = Store(DATA / "store_version_4")
    assert tuple(store.conversion) == ("random", DATES) and store.manifest["version"] == 4
    options = {"num_neighbors": [-1], "time_attr": "time", "input_pred_nodes": [0], "input_pred_time": ["2024-02-15"]}
    [batch] = ScaleGNNDataModule(store.path, **options).predict_dataloader()
    assert sorted(batch.x[:, 0].tolist()) == [0.5, 1.5, 2.5]


def as_table(events):
    return "source,target,t\n" + "".join(f"{source},{target},{time}\n" for source, target, time in events)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(EVENTS, EVENTS, st.booleans(), st.sampled_from([100, format.RUN_BYTES]))
def test_events_keep_their_history_and_get_their_reverses(events, pairs, undirected, run_bytes):
    held_out = pairs + [(target, source, time) for source, target, time in pairs] * undirected
    kept = [own for own in events if not any(own[:2] == pair[:2] and own[2] >= pair[2] for pair in held_out)]
    kept += [(target, source, time) for source, target, time in kept if (target, source, time) not in kept] * undirected
    flags = f"--nodes @n --edges @e --test-pairs @p --time-column t {'--undirected' * undirected}"
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(format, "RUN_BYTES", run_bytes)
        store = converted(Path(folder), flags, n="id\n0\n1\n2\n3\n", e=as_table(events), p=as_table(pairs))
        assert events_in(whole(store)) == Counter(kept)


@pytest.mark.parametrize(("pairs", "kept"), [("user,item,t\nu,i,5\n", [1]), ("user,item\nu,i\n", [])])
def test_a_given_reverse_type_keeps_the_same_history(pairs, kept, tmp_path):
    flags = "--edges user,buys,item=@e item,rev_buys,user=@e --val-pairs buys=@p --time-column t"
    graph = whole(converted(tmp_path, flags, e="user,item,t\nu,i,1\nu,i,5\nu,i,9\n", p=pairs))
    assert graph[BUYS].edge_time.tolist() == graph["rev_buys"].edge_time.tolist() == kept


@pytest.mark.parametrize("times", [torch.tensor([1, 6, 2]), torch.tensor([[1.0], [6.0], [2.0]])])
def test_a_saved_graphs_events_get_their_reverses(times, tmp_path):
    data = Data(edge_index=torch.tensor([[0, 1, 0], [1, 0, 2]]), edge_time=times, num_nodes=4)
    store = write_store(source_of_data(data), tmp_path / "store", undirected=True, progress=False)
    assert set(events_in(whole(store.path))) == {(0, 1, 1), (1, 0, 1), (1, 0, 6), (0, 1, 6), (0, 2, 2), (2, 0, 2)}
