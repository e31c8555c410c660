"""`scalegnn info`: what a store holds."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from tqdm import tqdm

from lightning_scalegnn.graph import Attribute, EdgeType, Kind
from lightning_scalegnn.graph.store import Store, verify
from lightning_scalegnn.graph.store.format import dtype_name
from lightning_scalegnn.graph.store.summary import split_sizes

_SHOWN_CLASSES = 10
_OF_NODES = ("num_nodes", "classes", "class_names", "splits", "original_ids", "columns", "statistics")
_OF_EDGES = ("num_edges", "degrees", "loops", "added_edges")


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("scalegnn info", description="Show a store's sizes, degrees, classes and splits.")
    parser.add_argument("store", metavar="STORE", help="the folder that `scalegnn convert` wrote")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--verify", action="store_true", help="read everything, and check checksums and structure")
    options = parser.parse_args(args)
    store = Store(options.store)
    if options.verify:
        verify(store, progress=sys.stderr.isatty())
    if options.json:
        print(json.dumps(facts(store) | {"verified": options.verify}, indent=2))
    else:
        print(describe(store))
        if options.verify:
            print("Verified: the checksums and the structure are right.")


def facts(store: Store) -> dict[str, Any]:
    size = sum(array.nbytes for part in store.with_parts() for array in part.arrays.values())
    found = {"path": str(store.path), "version": store.manifest["version"], "bytes": size}
    if not store.nodes:
        return found | _contents(store)
    return found | {
        "num_nodes": sum(part.num_nodes for part in store.nodes.values()),
        "num_edges": sum(part.num_edges for part in store.relations.values()),
        "node_types": {node_type: _contents(part, without=_OF_EDGES) for node_type, part in store.nodes.items()},
        "edge_types": [_relation(edge_type, part) for edge_type, part in store.relations.items()],
        "attributes": _contents(store)["attributes"],
        "notes": store.notes,
    }


def _relation(edge_type: EdgeType, store: Store) -> dict[str, object]:
    without = _OF_NODES if edge_type[0] == edge_type[2] else (*_OF_NODES, "loops")
    return {"type": edge_type, **_contents(store, without)}


def _contents(store: Store, without: tuple[str, ...] = ()) -> dict[str, object]:
    ids = store.manifest["arrays"].get("ids")
    found = {
        "num_nodes": store.num_nodes,
        "num_edges": store.num_edges,
        **store.summary,
        "splits": {split: _split_sizes(store, split) for split in store.summary["splits"]},
        "columns": store.manifest.get("columns"),
        "statistics": store.manifest.get("statistics"),
        "class_names": store.class_names,
        "time_unit": store.conversion.time_unit,
        "original_ids": "text" if "id_offsets" in store.arrays else ids and ids["dtype"],
        "attributes": {name: _attribute(store, attribute) for name, attribute in store.attributes.items()},
        "notes": store.notes,
    }
    return {key: value for key, value in found.items() if key not in without}


def describe(store: Store) -> str:
    found = facts(store)
    size = tqdm.format_sizeof(found["bytes"], "B")
    blocks = [[_row("Store", f"{store.path} ({size}, format {found['version']})"), *_lines(store, found)]]
    for node_type, about in found.get("node_types", {}).items():
        blocks.append([_row("Node type", node_type), *_lines(store.nodes[node_type], about)])
    for about in found.get("edge_types", ()):
        blocks.append([_row("Edge type", ",".join(about["type"])), *_lines(store.relations[about["type"]], about)])
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _lines(store: Store, found: dict[str, Any]) -> Iterator[str]:
    if "num_nodes" in found:
        ids = found.get("original_ids")
        yield _row("Nodes", f"{found['num_nodes']:,}" + (f", with {ids} ids" if ids else ""))
    if "num_edges" in found:
        yield _row("Edges", f"{found['num_edges']:,}" + (f" ({found['loops']:,} loops)" if "loops" in found else ""))
    if "degrees" in found:
        text = "{min:,} to {max:,}, mean {mean:,.1f}; {zero:,} nodes have no incoming edge"
        yield _row("In-degree", text.format(**found["degrees"]))
    if "splits" in found:
        yield _row("Classes", _classes(store))
        yield _row("Splits", _splits(found["splits"], "y" in store.attributes))
    for position, (name, about) in enumerate(found["attributes"].items()):
        yield _row("" if position else "Attributes", f"{name}: {_in_words(about)}")
    if found.get("time_unit"):
        yield _row("Times", found["time_unit"])
    yield from found["notes"]


def _split_sizes(store: Store, split: str) -> int | list[int]:
    """Release 0.1.0 recorded the nodes in any of several splits."""
    mask = store.attributes[f"{split}_mask"].value
    return store.summary["splits"][split] if mask.ndim == 1 else split_sizes(mask)


def _splits(sizes: dict[str, Any], has_labels: bool) -> str:
    several = max((len(size) for size in sizes.values() if isinstance(size, list)), default=0)
    first = ", ".join(
        f"{split} {size[0] if isinstance(size, list) else size:,}" for split, size in sizes.items() if size != []
    )
    if several:
        return f"{several}, of which the first has {first}. `convert --split K` keeps one"
    return first or ("none. `convert` takes `--random-split` or `--split-column`" if has_labels else "none")


def _row(title: str, text: str) -> str:
    return f"{title:<12}{text}"


def _in_words(about: dict[str, object]) -> str:
    if about["kind"] == "pairs":
        return f"{about['count']:,} pairs" + (", with labels" if about["has_labels"] else "")
    if about["kind"] == "lists":
        return f"lists of up to {about['longest']:,} ids, {about['count']:,} in all"
    return f"{about['dtype']} {about['shape']}" if "shape" in about else f"{about['value']!r:.60}"


def _attribute(store: Store, attribute: Attribute) -> dict[str, object]:
    kind, value, _ = attribute
    if kind is Kind.EDGE_INDEX:
        return {"kind": kind.value, "dtype": "int64", "shape": [2, store.num_edges]}
    if kind is Kind.PAIRS:
        return {"kind": kind.value, "count": value.num_edges, "has_labels": "edge_label" in value.attributes}
    if kind is Kind.LISTS:
        return {"kind": kind.value, "count": len(value.values), "longest": value.longest}
    if isinstance(value, Tensor):
        return {"kind": kind.value, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    return {"kind": kind.value, "value": value}


def _classes(store: Store) -> str:
    if (classes := store.summary["classes"]) is None:
        return "none: `y` is not one class for each node" if "y" in store.attributes else "none"
    names = store.class_names or range(classes["count"])
    sizes = [
        f"{name if str(name).isprintable() else repr(name)}: {size:,}"
        for name, size in zip(names[:_SHOWN_CLASSES], classes["sizes"], strict=False)
    ]
    if classes["count"] > _SHOWN_CLASSES:
        sizes.append("...")
    return f"{classes['count']:,} ({', '.join(sizes)}); {classes['unlabelled']:,} nodes have no label"
