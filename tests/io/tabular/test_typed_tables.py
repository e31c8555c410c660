"""`scalegnn convert` on typed tables, tables of pairs, and columns of lists."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.cli import convert
from lightning_scalegnn.graph.ownership import slots_of
from lightning_scalegnn.graph.store import Store, format
from lightning_scalegnn.io.opening import open_graph
from lightning_scalegnn.io.tabular import parquet
from support.stores import assert_opens_as

FILES = {
    "users.csv": "user_id\nann\nbob\n7\n",
    "items.csv": "id,price,TAGS\n7,1.5,3 4\n8,2.5,\n",
    "buys.csv": "item_id,user_id,amount\n8,7,1\n7,ann,2\n7,bob,3\n8,bob,4\n",
    "follows.csv": "ann,bob\nbob,ann\n7,ann\n",
    "later.csv": "user,item,label\nbob,7,1\nbob,8,0\n",
}
SHOP = "store --nodes user=users.csv item=items.csv --edges user,buys,item=buys.csv"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


def run(line):
    convert.main([*line.split(), "--quiet"])


def edges_of(graph):
    return graph.listed_edges[1].t().tolist()


def test_typed_tables_give_each_type_its_ids_and_flags(capsys):
    flags = "--slot-columns item=tags --weight-column buys=amount --undirected"
    run(f"{SHOP} user,follows,user=follows.csv --test-pairs buys=later.csv {flags}")
    data, ends, weights = HeteroData(), torch.tensor([[2, 0, 1], [1, 0, 1]]), torch.tensor([1.0, 2, 4])
    data["user"].num_nodes = 3
    data["item"].update({"x": torch.tensor([[1.5], [2.5]]), "tags": torch.tensor([3, 4])})
    data["item"].tags_offsets = torch.tensor([0, 2])
    data["user", "buys", "item"].update({"edge_index": ends, "edge_weight": weights})
    data["buys"].update({"test_edge_label_index": torch.tensor([[1, 1], [0, 1]]), "test_edge_label": torch.eye(2)[0]})
    data["user", "follows", "user"].edge_index = torch.tensor([[0, 1, 2, 0], [1, 0, 0, 2]])
    data["item", "rev_buys", "user"].update({"edge_index": ends.flip(0), "edge_weight": weights})
    assert_opens_as("store", data)
    nodes = open_graph("store").nodes
    assert nodes["user"].original_ids(slots_of(torch.arange(3), 3)).to_pylist() == ["ann", "bob", "7"]
    assert nodes["item"].original_ids(slots_of(torch.arange(2), 2)).to_pylist() == [7, 8]
    assert "Left out 1 of the edges" in capsys.readouterr().out


def test_a_type_without_a_table_has_the_ids_that_occur():
    Path("later.csv").write_text("user,item,amount\neve,7,9\n")
    run("store --nodes item=items.csv --edges user,buys,item=buys.csv --test-pairs buys=later.csv --time-column amount")
    graph = open_graph("store")
    assert graph.nodes["user"].original_ids(slots_of(torch.arange(4), 4)).to_pylist() == ["7", "ann", "bob", "eve"]
    buys = graph.relations["user", "buys", "item"]
    assert edges_of(buys) == [[0, 1], [1, 0], [2, 0], [2, 1]]
    assert buys.take("edge_time", buys.listed_edges[0]).tolist() == [1, 2, 3, 4]
    assert buys.attributes["test_edge_label_index"].value.tensor("edge_label_time").tolist() == [9]


def test_a_held_out_pair_is_no_edge_of_a_given_reverse_type():
    run(f"{SHOP} item,rev_buys,user=buys.csv --val-pairs user,buys,item=later.csv")
    assert edges_of(open_graph("store").relations["item", "rev_buys", "user"]) == [[1, 2], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("flags", "edges"),
    [
        ("--train-pairs", [[0, 1], [1, 0], [2, 0]]),
        ("--val-pairs", [[1, 0], [2, 0]]),
        ("--undirected --test-pairs", [[2, 0], [0, 2]]),
    ],
)
def test_only_training_pairs_carry_messages(flags, edges, monkeypatch):
    monkeypatch.setattr(format, "RUN_BYTES", 16)
    Path("pairs.csv").write_text("source,target\n7,7\nann,bob\nbob,7\n")
    run(f"--nodes users.csv --id-column user_id --edges follows.csv {flags} pairs.csv store")
    assert edges_of(open_graph("store")) == edges


def test_a_path_with_an_equals_sign_is_no_type():
    Path("day=1").mkdir()
    Path("follows.csv").rename("day=1/follows.csv")
    run("store --nodes users.csv --id-column user_id --edges day=1/*.csv")
    assert Store("store").num_edges == 3


def convert_lists(cells):
    ids = [f"n{row}" for row in range(len(cells))]
    if isinstance(cells, pa.Array):
        pq.write_table(pa.table({"id": ids, "tags": cells}), "nodes")
    else:
        Path("nodes").write_text("id\ttags\n" + "".join(f"{id}\t{cell}\n" for id, cell in zip(ids, cells, strict=True)))
    Path("edges").write_text("source,target\n")
    run("store --nodes nodes --edges edges --slot-columns tags")


@pytest.mark.parametrize(
    ("cells", "values", "offsets"),
    [
        (
            ["1 2", "", "[3, -4]", "NA", "5;6|7", "[]", f"{{{2**64 - 1}}}"],
            [1, 2, 3, -4, 5, 6, 7, -1],
            [0, 2, 2, 4, 4, 7, 7],
        ),
        (pa.array([[2**63, 1], None, [], [2]], pa.list_(pa.uint64())), [-(2**63), 1, 2], [0, 2, 2, 2]),
        (pa.array([["5"], [], ["6", "7"]], pa.large_list(pa.large_string())), [5, 6, 7], [0, 1, 1]),
        (pa.array([None, 3, 4], pa.int8()), [3, 4], [0, 0, 1]),
        (pa.array([None, None]), [], [0, 0]),
    ],
)
def test_lists_keep_their_order_and_bits(cells, values, offsets, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    convert_lists(cells)
    lists = {"tags": torch.tensor(values, dtype=torch.long), "tags_offsets": torch.tensor(offsets)}
    assert_opens_as("store", Data(edge_index=torch.empty(2, 0, dtype=torch.long), num_nodes=len(cells), **lists))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2 red"], r"line 3, column 2 \('tags'\): '2 red' holds 'red'"),
        (["1.2E+18"], "Write them in digits"),
        (["[1, 2"], r"holds '\[1'"),
        (["1", f"{2**64}"], f"line 3.*{2**64}, which does not fit"),
        (pa.array([[1], [2, None]]), "row 2.*a null among"),
        (pa.array([[1.0]]), "Save the ids as integers"),
    ],
)
def test_a_bad_list_is_refused_with_its_place(cells, message):
    with pytest.raises(ValueError, match=message):
        convert_lists(cells)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("user,sees,ad=buys.csv --nodes ads=items.csv", "unknown type 'ad'. The graph has 'user', 'item', 'ads'"),
        ("sees=buys.csv", "three parts"),
        ("follows.csv", "needs a type and a file"),
        ("user,likes,item=follows.csv", "line 1, column 2: 'bob' is not the id of a node of the type 'item'"),
        ("--test-pairs likes=later.csv", "`--test-pairs` names the unknown type 'likes'"),
        ("--test-pairs buys=follows.csv", "remove the pair"),
        ("--slot-columns items=tags", "`--slot-columns` names the unknown type 'items'"),
        ("--weight-column user=amount", "`--weight-column` names the unknown type 'user'"),
        ("--slot-columns tags", "users.csv, line 1: there is no column 'tags'"),
    ],
)
def test_a_bad_typed_command_is_refused_and_leaves_nothing(more, message):
    with pytest.raises(ValueError, match=message):
        run(f"{SHOP} {more}")
    assert set(os.listdir()) == set(FILES)


def test_a_list_may_not_take_the_name_of_the_features():
    Path("items.csv").write_text("id,x\n7,1 2\n8,3\n")
    with pytest.raises(ValueError, match="'x' means something else"):
        run(f"{SHOP} --slot-columns item=x")
