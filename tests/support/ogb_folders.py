"""Small folders in OGB's raw layouts."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

SPLITS = {"arxiv": "time", "products": "sales_ranking", "proteins": "species", "papers100M": "time"}


def write_table(path: Path, values) -> None:
    """NaN is an empty cell, which is quoted if it is alone on its line."""
    values = np.asarray(values)
    rows = (values[:, None] if values.ndim == 1 else values).tolist()
    lines = [",".join("" if cell != cell else repr(cell) for cell in row) or '""' for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode(), 1))


def write_ogb(root: Path, name: str, data: Data, binary: bool | None = None) -> Path:
    """Write `root/ogbn_<name>`, by default in the layout that OGB uses for that name, and return it.

    The edges are written as they are, so for products and proteins, whose readers add the reverses, list each once.
    """
    folder = Path(root) / f"ogbn_{name}"
    raw = folder / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    labels = data.y.reshape(data.num_nodes, -1).numpy()
    keys = {"x": "node_feat", "edge_attr": "edge_feat", "node_year": "node_year", "node_species": "node_species"}
    arrays = {key: data[attribute].numpy() for attribute, key in keys.items() if attribute in data}
    if name == "papers100M" if binary is None else binary:
        counts = {"num_nodes_list": [data.num_nodes], "num_edges_list": [data.num_edges]}
        np.savez_compressed(raw / "data.npz", edge_index=data.edge_index.numpy(), **counts, **arrays)
        np.savez_compressed(raw / "node-label.npz", node_label=labels)
    else:
        tables = {key.replace("_feat", "-feat"): array for key, array in arrays.items()}
        tables |= {"edge": data.edge_index.t(), "node-label": labels}
        tables |= {"num-node-list": [data.num_nodes], "num-edge-list": [data.num_edges]}
        for stem, values in tables.items():
            write_table(raw / f"{stem}.csv.gz", values)
    for split, stem in (("train", "train"), ("val", "valid"), ("test", "test")):
        path = folder / "split" / SPLITS.get(name, "random") / f"{stem}.csv.gz"
        write_table(path, torch.nonzero(data[f"{split}_mask"]))
    return folder


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()))


def write_typed_raw(folder: Path, data) -> None:
    """A `HeteroData`'s nodes, features and edges. Its edge types are numbered in `edge_reltype`, as in OGB."""
    raw, counts = folder / "raw", [str(store.num_nodes) for store in data.node_stores]
    write_text(raw / "num-node-dict.csv.gz", f"{','.join(data.node_types)}\n{','.join(counts)}\n")
    write_text(raw / "triplet-type-list.csv.gz", "".join(f"{','.join(edge_type)}\n" for edge_type in data.edge_types))
    for node_type, x in data.collect("x", allow_empty=True).items():
        write_table(raw / "node-feat" / node_type / "node-feat.csv.gz", x)
    for number, (edge_type, store) in enumerate(data.edge_items()):
        store.edge_reltype = torch.full((store.num_edges, 1), number)
        tables = {"edge": store.edge_index.t(), "num-edge-list": [store.num_edges], "edge_reltype": store.edge_reltype}
        for stem, values in tables.items():
            write_table(raw / "relations" / "___".join(edge_type) / f"{stem}.csv.gz", values)
