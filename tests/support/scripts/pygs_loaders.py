"""Checks a batch of PyG's own loaders for each case in a folder, and saves the names and types of its attributes."""

import sys
from pathlib import Path

import torch
from forms import PAIRS_TYPE, assert_form, assert_pairs
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

folder, found = Path(sys.argv[1]), []
values, cases = torch.load(folder / "cases.pt")
is_typed = "x" not in values
data = (HeteroData if is_typed else Data).from_dict(values)
for options in cases:
    own = {name: value for name, value in options.items() if not name.startswith("neg_")}
    if "neg_sampling" in options:
        pairs, mode = data[PAIRS_TYPE] if is_typed else data, options["neg_sampling"]
        own["edge_label_index"] = (PAIRS_TYPE, pairs.edge_label_index) if is_typed else pairs.edge_label_index
        own["edge_label_time"] = pairs.edge_label_time if "time_attr" in options else None
        own["neg_sampling"] = mode and {"mode": mode, "amount": options["neg_amount"]}
        assert_pairs(data, batch := next(iter(LinkNeighborLoader(data, **own))), options)
    else:
        seeds = ("user", data["user"].train_mask) if is_typed else data.train_mask
        assert_form(data, batch := next(iter(NeighborLoader(data, input_nodes=seeds, **own))), options)
    found.append([{name: str(getattr(v, "dtype", type(v))) for name, v in store.items()} for store in batch.stores])
torch.save(found, folder / "forms.pt")
