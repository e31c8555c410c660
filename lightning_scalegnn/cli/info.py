"""`scalegnn info`: what a store holds."""

import argparse
import json
import sys
from typing import Any

from torch import Tensor
from tqdm import tqdm

from lightning_scalegnn.graph.attributes import Attribute, Kind
from lightning_scalegnn.graph.store import Store, verify
from lightning_scalegnn.graph.store.format import dtype_name

_SHOWN_CLASSES = 10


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
        print(describe(store) + "\nVerified: the checksums and the structure are right." * options.verify)


def facts(store: Store) -> dict[str, Any]:
    ids = store.manifest["arrays"].get("ids")
    return {
        "path": str(store.path),
        "version": store.manifest["version"],
        "bytes": sum(array.nbytes for array in store.arrays.values()),
        "num_nodes": store.num_nodes,
        "num_edges": store.num_edges,
        **store.summary,
        "class_names": store.class_names,
        "original_ids": "text" if "id_offsets" in store.arrays else ids and ids["dtype"],
        "attributes": {name: _attribute(store, attribute) for name, attribute in store.attributes.items()},
        "notes": store.notes,
    }


def describe(store: Store) -> str:
    found = facts(store)
    degrees, size = found["degrees"], tqdm.format_sizeof(found["bytes"], "B")
    rows = [
        ("Store", f"{store.path} ({size}, format {found['version']})"),
        ("Nodes", f"{store.num_nodes:,}" + (f", with {found['original_ids']} ids" if found["original_ids"] else "")),
        ("Edges", f"{store.num_edges:,} ({found['loops']:,} loops)"),
        ("In-degree", "{min:,} to {max:,}, mean {mean:,.1f}; {zero:,} nodes have no incoming edge".format(**degrees)),
        ("Classes", _classes(store)),
        ("Splits", ", ".join(f"{split} {count:,}" for split, count in found["splits"].items()) or "none"),
    ]
    for position, (name, about) in enumerate(found["attributes"].items()):
        text = f"{about['dtype']} {about['shape']}" if "shape" in about else f"{about['value']!r:.60}"
        rows.append(("" if position else "Attributes", f"{name}: {text}"))
    return "\n".join([*(f"{title:<12}{text}" for title, text in rows), *store.notes])


def _attribute(store: Store, attribute: Attribute) -> dict[str, Any]:
    kind, value, _ = attribute
    if kind is Kind.EDGE_INDEX:
        return {"kind": kind.value, "dtype": "int64", "shape": [2, store.num_edges]}
    if isinstance(value, Tensor):
        return {"kind": kind.value, "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
    return {"kind": kind.value, "value": value}


def _classes(store: Store) -> str:
    if (classes := store.summary["classes"]) is None:
        return "none: `y` is not one class for each node" if "y" in store.attributes else "none"
    names = store.class_names or range(classes["count"])
    sizes = [f"{name}: {size:,}" for name, size in zip(names[:_SHOWN_CLASSES], classes["sizes"], strict=False)]
    shown = ", ".join(sizes + ["..."] * (classes["count"] > _SHOWN_CLASSES))
    return f"{classes['count']:,} ({shown}); {classes['unlabelled']:,} nodes have no label"
