"""Tables as people save them give the clean graph, or an error that says where to look."""

import csv
import gzip
import io
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_scalegnn.io.tabular import files
from scalegnn_kernels import probing
from support.tables import NO_EDGES, as_bytes, read

NODES = "id,label,split,age,score,city\nann,cat,train,31,0.5,Bern\n007,dog,val,45,-2.25,Köln\n7,,,28,1000.5,Oslo\n"
EDGES = "source,target\nann,007\n7,ann\n007,7\n"
CLEAN = {
    "x": [[31, 0.5], [45, -2.25], [28, 1000.5]],
    "y": [0, 1, -1],
    "train_mask": [True, False, False],
    "val_mask": [False, True, False],
    "test_mask": [False, False, False],
    "edge_index": [[0, 2, 1], [1, 0, 2]],
    "ids": ["ann", "007", "7"],
    "classes": ["cat", "dog"],
}


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def in_parts(text, header):
    top, first, *rest = text.splitlines(keepends=True)
    return [top + first, "", gzip.compress(((top if header else "") + "".join(rest)).encode())]


def with_index(text):
    return "".join(f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(text.splitlines()))


SAVINGS = {
    "clean": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "grouped digits": lambda text: text.replace("1000.5", '"1,000.5"'),
    "blanks": lambda text: text.replace(",,,", ',"",NA,').replace(",", "   "),
    "blanks and quotes": each_line(lambda line: '"' + line.replace(",", '"  "') + '" '),
    "sep line": lambda text: "sep=:\n" + text.replace(",", ":"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "padded quotes": each_line(lambda line: '"' + line.replace(",", '" , "') + '"'),
    "padding": each_line(lambda line: f" {line.replace(',', ' , ')}\t"),
    "trailing separator": each_line(lambda line: f"{line},"),
    "blank rows": each_line(lambda line: f"\n{line}\n  \n,,,,,\n,"),
    "title": lambda text: f'"Our" graph by id\nExported, 2024\n\n{text}',
    "comments": lambda text: f"# id, label\n# it's 5\" wide\n{text}",
    "commented header": lambda text: f"# Made by NumPy\n# {text}",
    "letter case": lambda text: re.sub("^.*|train", lambda word: word[0].upper(), text),
    "validation": lambda text: text.replace("val", "Validation"),
    "pandas index": with_index,
    "parts with headers": lambda text: in_parts(text, header=True),
    "parts with one header": lambda text: in_parts(text, header=False),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them_give_the_clean_graph(saving, chunks):
    assert read(SAVINGS[saving](NODES), SAVINGS[saving](EDGES)) == CLEAN


@pytest.mark.parametrize(
    "edges",
    [
        "ann,007\n7,ann\n007,7\n",
        "A small graph\nann 007\n7\tann\n007   7\n",
        "# Nodes: 3 Edges: 3\n# FromNodeId\tToNodeId\nann\t007\n7\tann\n007\t7\n",
        "Target,Source\n007,ann\nann,7\n7,007\n",
        "id,dst,src\n7,007,ann\n8,ann,7\n9,7,007\n",
        "paper_a,paper_b,source\nann,007,web\n7,ann,web\n007,7,book\n",
        ["source,target\nann,007\n", "TARGET;SOURCE\nann;7\n", {"source": ["007"], "target": [7]}],
        ["ann,007\n", "7,ann\n007,7\n"],
        {
            "__index_level_0__": [4, 5, 6],
            "a": pa.array(["ann", "7", "007"]).dictionary_encode(),
            "b": ["007", "ann", "7"],
        },
        gzip.compress(as_bytes({"a": ["ann", "7", "007"], "b": pa.array(["007", "ann", "7"], pa.large_string())})),
    ],
    ids=lambda edges: str(edges)[:12] if isinstance(edges, str) else type(edges).__name__,
)
def test_edges_find_their_header_and_direction(edges):
    assert read(NODES, edges) == CLEAN


def test_parquet_gives_the_same_graph_and_says_how(chunks):
    nodes = {
        "id": ["ann", "007", "7"],
        "label": ["cat", "dog", None],
        "split": pa.array(["train", "valid", None]).dictionary_encode(),
        "age": pa.array([31, 45, 28], pa.uint8()),
        "rest": [[0.5], [-2.25], [1000.5]],
        "city": ["Bern", "Köln", None],
    }
    assert read(nodes, EDGES, notes := []) == CLEAN
    assert {"Nodes: `x` is 'age', 'rest'.", "Edges: the source and the target are 'source', 'target'."} < set(notes)
    assert any(note.startswith("Nodes: left out 'city'.") for note in notes)


def test_flags_name_other_columns():
    graph = read(
        "name;a;b;fold;f;g\né;1;0;test;1.234;1\nz;0;1;;2;2\n".encode("cp1252"),
        "w;x;y;k\n0,5;é;z;3\n".encode("cp1252"),
        **{"id_column": "Name", "label_columns": ["a", "b"], "split_column": "fold", "feature_columns": ["5"]},
        **{"source_column": "y", "target_column": "x", "weight_column": "w", "edge_feature_columns": ["k", "w"]},
        **{"decimal": ",", "encoding": "cp1252"},
    )
    assert (graph["x"], graph["y"], graph["test_mask"]) == ([[1234], [2]], [[1, 0], [0, 1]], [True, False])
    assert (graph["edge_index"], graph["edge_weight"], graph["edge_attr"]) == ([[1], [0]], [0.5], [[3, 0.5]])


def test_headers_can_be_declared():
    graph = read("0;1,5\n1;2,5\n", "0,1\n1,0\n", nodes_header=False, edges_header=True)
    assert (graph["x"], graph["edge_index"]) == ([[1.5], [2.5]], [[1], [0]])


def test_a_glob_lists_files_in_natural_order(tmp_path):
    for name in "e10.csv", "e9.csv", "other":
        (tmp_path / name).touch()
    assert [path.name for path in files.find_files([f"{tmp_path}/e*"])] == ["e9.csv", "e10.csv"]
    with pytest.raises(ValueError, match="There is no file at"):
        files.find_files([f"{tmp_path}/n*"])


@pytest.mark.parametrize(
    "ids",
    [
        [2**53 + 1, 2**53, -(2**63)],
        [2**64 - 1, 0],
        [str(2**64), "1"],
        ["-1", str(2**63)],
        ["007", "7", "+7", "7.0"],
        ["NA", "null", "nan", "id"],
        ["#a", "#b"],
        ["PAR1", "a b"],
    ],
)
def test_ids_are_kept_exactly(ids):
    column = pa.array(ids, pa.uint64() if ids[0] == 2**64 - 1 else None)
    for nodes in "id\n" + "".join(f"{name}\n" for name in ids), {"id": column}:
        for edges in f"{ids[0]},{ids[1]}\n", {"u": column[:1], "v": column[1:2]}:
            assert read(nodes, edges) == {"ids": ids, "edge_index": [[0], [1]], "classes": None}


def test_ids_with_the_same_hash_are_told_apart_by_their_bytes():
    offsets, content, buckets = np.array([0, 1, 2]), np.frombuffer(b"ab", np.uint8), np.zeros(4, np.int64)
    offsets.flags.writeable = False
    assert probing.insert_all(buckets, offsets, content) == (-1, -1)
    key_offsets, nodes = np.frombuffer(offsets.astype(np.int32).tobytes(), np.int32), np.empty(2, np.int64)
    probing.find_all(buckets, offsets, np.frombuffer(b"ac", np.uint8), key_offsets, content, nodes)
    assert nodes.tolist() == [0, -1]


@pytest.mark.parametrize(
    ("cells", "options", "y", "classes"),
    [
        (["2", "0", "", "7"], {}, [2, 0, -1, 7], None),
        (["1.0", "NaN", "0.0", "NA", "-1"], {}, [1, -1, 0, -1, -1], None),
        (["True", "false"], {}, [1, 0], None),
        (["0.5", "-2", ""], {}, [0.5, -2, np.nan], None),
        (["3", "-2"], {"label_type": "number"}, [3.0, -2.0], None),
        (["1", "-1"], {"label_type": "text"}, [1, 0], ["-1", "1"]),
        (["b", "NA", "a"], {"missing_labels": ["NA"]}, [1, -1, 0], ["a", "b"]),
        (["\xe9", "e\u0301", "a"], {}, [1, 1, 0], ["a", "\xe9"]),
        (["EU", "NA"], {"label_type": "text"}, [0, 1], ["EU", "NA"]),
        (["b", "3", "None", "b"], {}, [2, 0, 1, 2], ["3", "None", "b"]),
    ],
)
def test_labels(cells, options, y, classes):
    graph = read("id,label\n" + "".join(f"n{row},{cell}\n" for row, cell in enumerate(cells)), **options)
    np.testing.assert_array_equal(graph["y"], y, strict=True)
    assert graph["classes"] == classes


def test_float_labels_in_parquet_are_classes():
    assert read({"id": [1, 2, 3, 4], "label": [1.0, np.nan, None, 0.0]})["y"] == [1, -1, -1, 0]


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        (NODES, "source,target\n\nann,7\n,\nann,07\n", "edges, line 5, column 2 ('target'): '07' is not the id"),
        (NODES, "ann,zed\n7,ann\n", "edges, line 1, column 2: 'zed' is not the id"),
        (NODES, "8,9\n7,ann\n", "edges, line 1, column 1: '8' is not the id"),
        (NODES, "zed,yan\nann,ann\n", "line 1, column 1: 'zed', 'yan' may be a header or an edge"),
        ("id\nu\nv\n", "u,v\nv,u\n", "may be a header or an edge"),
        (NODES, "ann\n7,ann\n7,7\n", "edges, line 1, column 2: the row 'ann' has 1 cell(s)"),
        (NODES, {"a": ["7"] * 3, "b": ["7", "7", None]}, "edges, row 3, column 2 ('b'): an empty cell is no id"),
        (NODES, {"a": [2.0**53], "b": [7.0]}, "row 1, column 1 ('a'): 9007199254740992.0 is a float"),
        (NODES, ["source,target\n7,7\n", "source,target,w\n7,7,1\n"], "part-10, line 1: the columns are"),
        (NODES, "", "There is no table in"),
        (NODES, gzip.compress(EDGES.encode())[:-9], "edges is a truncated or damaged gzip file"),
        (NODES, as_bytes({"a": [7], "b": [7]})[:-9], "edges is a truncated or damaged Parquet file"),
        (NODES, b"PK\x03\x04", "is a zip archive or an Excel workbook"),
        ('id,t\na,"x\ny"\n\nb,z\na,z\n', NO_EDGES, "line 6, column 1 ('id'): the id 'a' is repeated from"),
        ('t,id,f\n"x\ny",a,oops\nz,b,1\nz,c,2\n', NO_EDGES, "line 3, column 3 ('f'): 'oops' is not a number"),
        ("id,f\na,1\nb,inf\n", NO_EDGES, "line 3, column 2 ('f'): 'inf' is not a finite number"),
        ("id,f\na,5%\nb,6%\n", NO_EDGES, "line 2, column 2 ('f'): '5%' is not a number"),
        ("id\n1\n2\n", "#N/A,2\n1,2\n", "edges, line 1, column 1: '#N/A' is not the id"),
        ("7,0.5\n8,1.5\n", NO_EDGES, "If this row is no header, pass `--no-nodes-header`"),
        ("7\t0\t0\n8\t1\t0\n", NO_EDGES, "If this row is no header, pass `--no-nodes-header`"),
        (NODES, '{"nodes": [], "links": []}', "edges is JSON"),
        (NODES, '[\n  {"source": 7, "target": 7}\n]', "edges is JSON"),
        (NODES, '<?xml version="1.0"?>\n<graphml>', "edges is XML, such as GraphML"),
        (NODES, "edge_id,from_here,thither,note\n1,7,7,x\n", "Pass `--source-column` and `--target-column`"),
        ("id,f\na,1\nb,1e39\n", NO_EDGES, "line 3, column 2 ('f'): '1e39' is not a finite number"),
        ('id,f\na,"1,234"\n', NO_EDGES, "line 2, column 2 ('f'): '1,234' may have a decimal mark or a thousands"),
        ("id;f\na;1.234\n", NO_EDGES, "line 2, column 2 ('f'): '1.234' may have a decimal mark or a thousands"),
        ("id;f\na;0,5\nb;0,5\nc;1.5\n", NO_EDGES, "line 4, column 2 ('f'): '1.5' is no number with the decimal mark"),
        ("id,f\na,1\nb,0,5\n", NO_EDGES, "line 3, column 3: the row 'b,0,5' has 3 cell(s) instead of 2"),
        ("id,f,\na,1,\nb,0,5\n", NO_EDGES, "line 3, column 3: '5' has no name in the header"),
        ('id,t\na,"x\nb,"y\nc,z\n', NO_EDGES, "line 2, column 2 ('t'): the quote in '\"x' is not closed"),
        ('id,t\na,x\nb,"y\nc,z\n', NO_EDGES, "line 3, column 2 ('t'): the quote in '\"y' is not closed"),
        ("id,f\na,1\nb,2\nTotal,3\n", NO_EDGES, "line 4, column 1 ('id'): the last row holds the totals"),
        ("id,label\na,x\nid,label\n", NO_EDGES, "line 3, column 1 ('id'): 'id' repeats the header"),
        ("id,f,f\na,1,2\n", NO_EDGES, "line 1: more than one column is named 'f'"),
        ("node,lang,f\na,id,1\nb,en,2\n", NO_EDGES, "line 1: there is no column 'id' among 'node', 'lang', 'f'"),
        ("id,t\na,x\nb,ö\n".encode("cp1252"), NO_EDGES, "line 3, character 3: the byte 0xf6 is not utf-8"),
        ("id,f\n", NO_EDGES, "There are no nodes"),
        ("id,label,split\na,1,test\nb,,val\n", NO_EDGES, "line 3, column 2 ('label'): an empty cell is no label"),
        ("id,split\na,trian\n", NO_EDGES, "line 2, column 2 ('split'): 'trian' is no split"),
        ("id,label\na,l\nb,1\nc,2\n", NO_EDGES, "line 2, column 2 ('label'): 'l' is not a number"),
        ("id,label\na,0\nb,-2\n", NO_EDGES, "line 3, column 2 ('label'): '-2' is no class"),
        ("id,label\na,1\nb,-1\n", NO_EDGES, "has only -1 and 1"),
        ("id,label\na,EU\nb,NA\n", NO_EDGES, "line 3, column 2 ('label'): 'NA' may be a class or no label"),
        ("id,label\na,Cat\nb,cat\n", NO_EDGES, "line 3, column 2 ('label'): 'cat' may be the class 'Cat'"),
        ({"id": [1, 2], "f": [[1, 2], [3]]}, NO_EDGES, "row 2, column 2 ('f'): [3] does not have the first row's 2"),
        ({"id": [1, 2], "f": [[1], None]}, NO_EDGES, "row 2, column 2 ('f'): an empty cell is no list of numbers"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) and "\n" not in value else "",
)
def test_an_error_names_its_place(nodes, edges, message, chunks):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(nodes, edges)


@pytest.mark.parametrize(
    ("start", "filling", "size", "message"),
    [
        (b"id,t\na,", b"x", 2**20 + 1, r"line 2, column 2 \('t'\).* A cell may have 1,048,576"),
        (b'id,t\na,"', b"b,c\n", 2**21, r"line 2, column 2 \('t'\): the quote"),
        (b"id,t\na,", b"x", 2**25, "line 2: a line may have 16,777,216"),
        (b"id", b",x", 200_000, "line 1: a table may have 100,000 columns"),
    ],
)
def test_limits(start, filling, size, message):
    with pytest.raises(ValueError, match=message):
        read(gzip.compress(start + filling * size, 1))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    ids=st.lists(st.text('ab07 ,;"\t\n#é', min_size=1, max_size=4), min_size=1, max_size=6, unique=True),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    data=st.data(),
)
def test_what_csv_and_parquet_write_is_read_back(ids, separator, quoting, data):
    floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
    ids, x = [*ids, "text"], [data.draw(floats) for _ in range(len(ids) + 1)]
    pairs = data.draw(st.lists(st.tuples(*[st.integers(0, len(ids) - 1)] * 2), min_size=1, max_size=5))
    nodes = {"id": ids, "f": x}
    edges = {"source": [ids[u] for u, _ in pairs], "target": [ids[v] for _, v in pairs]}

    def as_csv(table):
        is_padded = any(name != name.strip() for name in ids)  # only quotes keep padding
        writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL if is_padded else quoting)
        writer.writerows([list(table), *zip(*table.values(), strict=True)])
        return text.getvalue()

    expected = {"ids": ids, "x": [[value] for value in x], "edge_index": np.transpose(pairs).tolist(), "classes": None}
    assert read(as_csv(nodes), as_csv(edges), decimal=".") == read(nodes, edges) == expected
