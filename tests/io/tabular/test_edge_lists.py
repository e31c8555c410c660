"""The ends of edges, edge lists without a table of nodes, and Matrix Market."""

import io
import re

import numpy as np
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tables import read

NODES = "id\n1\n2\n3\n4\n5\n"
EDGES = [(3, 1), (1, 2), (5, 3)]


def named_edges(graph):
    return [(graph["ids"][source], graph["ids"][target]) for source, target in zip(*graph["edge_index"], strict=True)]


@pytest.mark.parametrize("nodes", [NODES, None])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("edge_id,node_1,node_2", "{other},{source},{target}"),
        (":START_ID,weight:int,:END_ID", "{source},{other},{target}"),
        (":END_ID(User),since,name:START_ID(User)", "{target},{other},{source}"),
        ("~id,~from,~to", "{other},{source},{target}"),
        ("head,relation,tail", "{source},{other},{target}"),
        ("EdgeID,Protein1,Protein2", "{other},{source},{target}"),
        ("time,to_account,from_account", "{other},{target},{source}"),
        ("id,weight,FromNodeId,ToNodeId", "{other},{other},{source},{target}"),
        ("key,u,v", "{other},{source},{target}"),
        ("transaction_id,sender_id,recipient_id", "{other},{source},{target}"),
        ("source_name,source_id,target_id", "{other},{source},{target}"),
        ("step,nameOrig,nameDest", "{other},{source},{target}"),
        ("sender,recipient,to", "{source},{target},{other}"),
        ("id,parent_id,depth", "{source},{target},{other}"),
        ("id,target,note", "{source},{target},{other}"),
        ("rating_user,rated_user,r", "{source},{target},{other}"),
        ("caller,callee,start_index,end_index", "{source},{target},{other},{other}"),
        ("tail,head", "{source},{target}"),
        ("node_2,node_1", "{source},{target}"),
        ("id,friend,weight", "{source},{target},{other}"),
        ("buyer,seller,from,to", "{source},{target},{other},{other}"),
        ("buyer,seller,f1,f2", "{source},{target},{other},{other}"),
        ("f1,f2,source,target", "{other},{other},{source},{target}"),
        ("receiver,origin", "{target},{source}"),
        ("cited,citing", "{target},{source}"),
    ],
)
def test_the_header_tells_the_ends(header, row, nodes):
    rows = "".join(row.format(source=source, target=target, other=4) + "\n" for source, target in EDGES)
    assert named_edges(read(nodes, f"{header}\n{rows}")) == EDGES


@pytest.mark.parametrize("dtype", [pa.timestamp("ns"), pa.duration("ns")])
def test_a_column_that_is_left_out_may_have_any_type(dtype):
    assert named_edges(read(NODES, {"source": [1], "target": [2], "seen": pa.array([1001], dtype)})) == [(1, 2)]


def test_columns_that_hold_no_ids_raise_no_doubt():
    assert named_edges(read(NODES, "id,friend,from,to\n1,2,2019,2020\n")) == [(1, 2)]


@pytest.mark.parametrize(
    "header",
    [
        "edge_id,buyer,seller",
        "tx_id,payer,payee",
        "index,user,friend",
        "created_at,user,friend",
        "buyer,date,seller",
        "x,y,node1,node2",
        "id,friend,start,end",
        "src_ip,src_port,dst_ip,dst_port",
        "ride_id,start_lat,end_lat,start_station,end_station",
    ],
)
def test_a_header_that_speaks_against_the_first_columns_needs_flags(header):
    edges = f"{header}\n{'1,2,3,4,5'[: 2 * header.count(',') + 1]}\n"
    with pytest.raises(ValueError, match="Pass `--source-column` and `--target-column`"):
        read(NODES, edges)
    assert named_edges(read(NODES, edges, source_column="-1", target_column="1"))[0][1] == 1


def test_an_indented_first_edge_is_not_lost():
    assert named_edges(read(NODES, "\xa03 \xa01\n\xa01 \xa02\n\xa05 \xa03\n")) == EDGES
    with pytest.raises(ValueError, match="an empty cell is no id"):
        read(NODES, "\t2\t1\n\t4\t1\n")


def test_one_flag_leaves_the_other_end_to_its_name():
    assert named_edges(read(NODES, "buyer,price,target\n1,2,3\n", source_column="buyer")) == [(1, 3)]


def test_every_row_that_is_skipped_is_told():
    graph = read(NODES, ["# first\n#9,2\n3,1\n", "1,2\n", "Second export\n5,3\n"], notes := [])
    assert named_edges(graph) == EDGES
    skipped = [note.partition(" above")[0] for note in notes if note.startswith("Skipped")]
    assert skipped == ["Skipped '# first', '#9,2'", "Skipped 'Second export'"]


@pytest.mark.parametrize(
    "edges",
    [
        "# Directed graph\n# Nodes: 4 Edges: 3\n# FromNodeId\tToNodeId\n3\t1\n1\t2\n5\t3\n",
        "% asym unweighted\n% 3 4 4\n3 1\n1 2\n5 3\n",
        "3,1\n1,2\n5,3\n",
        "3::1::5::978300760\n1::2::3::978302109\n5::3::3::978301968\n",
        "3;1;0,5\n1;2;1,5\n5;3;2\n",
        "3 1 0,5\n1 2 1,5\n5 3 2,5\n",
        "3 1 {'w': 3, 'c': 1}\n1 2 {'w': 3, 'c': 1}\n5 3 {'w': 3, 'c': 1}\n",
        "follower,followed\n3,1\n1,2\n5,3\n",
        "Exported, 2024\n\nfollower,followed\n3,1\n1,2\n5,3\n",
        "Our graph\n3,1\n1,2\n5,3\n",
        "Our graph,\n,\n3,1\n1,2\n5,3\n",
        ",follower,followed\n0,3,1\n1,1,2\n2,5,3\n",
        ["source,target\n3,1\n", "source,target\n1,2\n", "5,3\n"],
        {"a": [3, 1, 5], "b": [1.0, 2.0, 3.0]},
    ],
    ids=lambda edges: str(edges)[:14],
)
def test_an_edge_list_alone_numbers_its_ids_as_they_occur(edges, chunks):
    assert read(None, edges) == {"ids": [3, 1, 2, 5], "edge_index": [[0, 1, 3], [1, 2, 0]], "classes": None}


@pytest.mark.parametrize("edges", ["ann bob\nbob eve\n", "source,target\nann,bob\nbob,eve\n", "u1,m7\nu2,m8\n"])
def test_an_edge_list_may_have_text_for_ids(edges):
    assert named_edges(read(None, edges)) == [tuple(re.split("[ ,]", line)) for line in edges.splitlines()[-2:]]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("#N/A,2\n1,2\n", "line 1, column 1: '#N/A', '2' may be a header or an edge"),
        ("a,b\n1,2\n#N/A,2\n", "line 3, column 1 ('a'): '#N/A' looks like no id"),
        ("a,b\n1,2\n2,3.0\n", "line 3, column 2 ('b'): '3.0' looks like no id"),
        ("a,b\n1,2\n1.23457E+11,2\n", "'1.23457E+11' looks like no id"),
        ("a,b\n1,2\na,b\n2,3\n", "line 3, column 1 ('a'): 'a' looks like no id"),
        ("1 2\n2 3\n# end\n", "line 3, column 1: '#' looks like no id"),
        ("a,b\n1,2\n,3\n", "line 3, column 1 ('a'): an empty cell is no id"),
        ("Exported,2024\n1,2\n2,3\n", "may be a header or an edge"),
        ("ann,bob\neve,dan\n", "may be a header or an edge"),
        ("userId,movieId,rating\n1,1,4.5\n", "Write `--edges user,rates,item=FILE`"),
        ("gene1,gene2\nTP53,MDM2\nBRCA1,BARD1\n", "may be a header or an edge"),
        ("EGFR,KRAS\nTP53,MDM2\nBRCA1,BARD1\n", "may be a header or an edge"),
        ("ann_lee,bob\ncy,di\ndi,ed\n", "may be a header or an edge"),
        ("1\t2\n2\t3\n# From\tTo\n", "'# From' looks like no id"),
        ("1 2\n2 3\n(2 rows)\n", "'(2' looks like no id"),
        ("% bip unweighted\n1 1\n", "Write `--edges user,rates,item=FILE`"),
        ("1\n2\n", "there is no telling which"),
    ],
)
def test_a_doubtful_edge_list_is_refused(edges, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(None, edges)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(-5, 300), st.integers(0, 40)), min_size=1, max_size=80))
def test_any_edge_list_keeps_its_edges_as_the_index_grows(edges):
    graph = read(None, {"u": [source for source, _ in edges], "v": [target for _, target in edges]})
    assert named_edges(graph) == edges and graph["ids"] == list(dict.fromkeys(np.ravel(edges)))


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("field", ["real", "pattern"])
def test_matrix_market_gives_scipys_matrix(symmetry, field, chunks):
    lower = scipy.sparse.coo_array(([1.5, -2.0, 3.0], ([1, 3, 3], [0, 0, 2])), (5, 5))
    matrix = {"general": lower, "skew-symmetric": lower - lower.T}.get(symmetry, lower + lower.T + scipy.sparse.eye(5))
    scipy.io.mmwrite(file := io.BytesIO(), matrix, "Made here", field, symmetry=symmetry)
    graph = read(None, file.getvalue(), separator=",")  # which may be meant for the nodes' table
    weights = graph.get("edge_weight", np.ones(len(graph["edge_index"][0])))
    found, expected = scipy.sparse.coo_array((weights, graph["edge_index"]), (5, 5)).toarray(), matrix.toarray()
    np.testing.assert_array_equal(found, expected if field == "real" else expected != 0)
    assert graph["ids"] == [1, 2, 3, 4, 5]


PATH = "%%MatrixMarket matrix coordinate pattern symmetric\n% a path\n3 3 2\n2 1\n3 2\n"


@pytest.mark.parametrize(
    ("ids", "path"), [("3 1 2", [1, 2, 3]), ("0 1 2", [0, 1, 2]), ("c a b", ["c", "a", "b"]), ("9 1 2 3", [1, 2, 3])]
)
def test_a_matrix_finds_its_nodes_by_id_or_else_by_row(ids, path):
    first, middle, last = path
    graph = read("id\n" + ids.replace(" ", "\n") + "\n", PATH)
    assert named_edges(graph) == [(middle, first), (first, middle), (last, middle), (middle, last)]


@pytest.mark.parametrize("text", [PATH.encode("utf-16"), PATH.encode("utf-8-sig"), PATH.replace(" ", "\xa0", 1)])
def test_a_matrix_is_known_however_it_was_saved(text):
    assert read(None, text) == read(None, PATH)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PATH.removesuffix("3 2\n"), "has 1 entries, but its sizes say 2"),
        (PATH.replace("3 2\n", "4 2\n").replace("3 4 2", "3 3 2"), "line 5, column 1 ('row'): '4' is not the id"),
        (PATH.replace("3 3 2", "3 4 2"), "is not square"),
        (PATH.replace("3 3 2", f"{10**13} {10**13} 2"), "would take at least"),
        (PATH.replace("coordinate", "array"), "of the kind `matrix coordinate`"),
        (PATH.replace("pattern", "complex"), "not complex"),
    ],
)
def test_a_bad_matrix_is_refused(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(None, text)
