"""Calls of `NeighborLoader` and `LinkNeighborLoader`, and what their batches hold. It imports nothing of this package.

Run as a script, in an environment that has pyg-lib and torch-sparse, it saves what PyG's own loaders give.
"""

import sys
from pathlib import Path

import torch
import torch_geometric.loader
from torch_geometric.data import Data, HeteroData

BUYS = ("user", "buys", "item")
FOLLOWS = ("user", "follows", "user")
ALL = {"num_neighbors": [-1, -1], "batch_size": 6}
SHAPES = {
    "plain": {},
    "one hop of none": {"num_neighbors": [-1, 0, -1]},
    "no hop": {"num_neighbors": []},
    "disjoint": {"disjoint": True},
    "bidirectional": {"subgraph_type": "bidirectional"},
    "bidirectional and disjoint": {"subgraph_type": "bidirectional", "disjoint": True},
    "induced": {"subgraph_type": "induced"},
    "undirected": {"directed": False},
    "replaced": {"replace": True, "num_neighbors": [3, 2]},
    "weighted": {"weight_attr": "edge_weight", "num_neighbors": [3, 2]},
    "nodes in time": {"time_attr": "born"},
    "edges in time": {"time_attr": "edge_seen"},
    "latest edges": {"time_attr": "edge_seen", "temporal_strategy": "last", "num_neighbors": [3, 2]},
}
NEGATIVES = {
    "binary": {"neg_sampling": "binary"},
    "a ratio": {"neg_sampling_ratio": 1.4},
    "triplet": {"neg_sampling": "triplet"},
    "triplets": {"neg_sampling": {"mode": "triplet", "amount": 3}},
}


def cases(data):
    """By name, a loader's class, its arguments, and whether nothing is left to chance."""
    is_typed = isinstance(data, HeteroData)
    users = data["user"] if is_typed else data
    listed = torch.tensor([9, 0, 66, 4, 31, 2, 17, 50])
    late = users.born.max() - torch.arange(8) * 9
    found = {}
    for name, shape in SHAPES.items():
        options = ALL | shape
        is_exact = "replace" not in shape and "weight_attr" not in shape
        is_timed = "time_attr" in shape
        starts = {"a list": {"input_nodes": listed} | ({"input_time": late} if is_timed else {})}
        if shape.get("time_attr") != "edge_seen":
            starts |= {"a mask": {"input_nodes": users.train_mask}, "all": {"input_nodes": None}}
        for start, given in starts.items():
            typed = {"input_nodes": ("user", given["input_nodes"])} if is_typed else {}
            found[f"{name}, {start}"] = "NeighborLoader", options | given | typed, is_exact
        for edge_type in (BUYS, FOLLOWS) if is_typed else (None,):
            pairs = torch.stack([listed, listed.flip(0) % 23])
            given = options | {"edge_label_index": (edge_type, pairs) if is_typed else pairs}
            given |= {"edge_label_time": late} if is_timed else {}
            found[f"{name}, pairs of {edge_type}"] = "LinkNeighborLoader", given, is_exact
            labelled = given | {"edge_label": torch.arange(16).view(8, 2)}
            found[f"{name}, labelled pairs of {edge_type}"] = "LinkNeighborLoader", labelled, is_exact
            for mode, negatives in NEGATIVES.items():
                found[f"{name}, {mode} of {edge_type}"] = "LinkNeighborLoader", given | negatives, False
    edges = ALL | {"edge_label_index": BUYS if is_typed else None, "batch_size": 100, "drop_last": True}
    return found | {"all edges": ("LinkNeighborLoader", edges, True)}


def described(batch, is_exact):
    """For each attribute its type, and as much of its shape and values as is not left to chance or to order."""
    found = {}
    for store in batch.stores:
        nodes, edges = _orders(batch, store) if is_exact else (None, None)
        for name, value in store.items():
            key = store._key, name
            if not isinstance(value, torch.Tensor):
                found[key] = value if is_exact or name == "batch_size" else (type(value).__name__, len(value))
            elif name in ("input_id", "seed_time", "edge_label", "edge_label_time"):
                found[key] = str(value.dtype), value.tolist()
            elif name == "edge_label_index" or name.startswith(("src_", "dst_")):
                found[key] = str(value.dtype), value.tolist() if is_exact else list(value.shape)
            elif not is_exact:
                found[key] = str(value.dtype), value.ndim
            elif name == "edge_index":
                found[key] = str(value.dtype), _named_ends(batch, store)[:, edges].tolist()
            else:
                found[key] = str(value.dtype), value[edges if name.startswith(("edge_", "e_id")) else nodes].tolist()
    return found


def _names(store):
    """Of the nodes, whatever their order in a hop."""
    hops = torch.tensor(store.get("num_sampled_nodes", [len(store.n_id)]))
    hop = torch.arange(len(hops)).repeat_interleave(hops)
    return (hop * 100 + store.get("batch", 0)) * 100 + store.n_id


def _named_ends(batch, store):
    sources, targets = (store, store) if store._key is None else (batch[store._key[0]], batch[store._key[2]])
    return torch.stack([_names(sources)[store.edge_index[0]], _names(targets)[store.edge_index[1]]])


def _orders(batch, store):
    nodes = _names(store).argsort(stable=True) if "n_id" in store else None
    if "edge_index" not in store:
        return nodes, None
    sources, targets = _named_ends(batch, store)
    return nodes, ((targets * 10**5 + sources) * 1000 + store.get("e_id", 0)).argsort(stable=True)


def results(package, data):
    found = {}
    for name, (loader, options, is_exact) in cases(data).items():
        found[name] = [described(batch, is_exact) for batch in getattr(package, loader)(data, **options)]
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    graphs = [(Data if "x" in values else HeteroData).from_dict(values) for values in torch.load(folder / "graphs.pt")]
    torch.save([results(torch_geometric.loader, data) for data in graphs], folder / "results.pt")
