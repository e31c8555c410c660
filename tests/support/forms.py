"""What a batch of PyG's `NeighborLoader` or `LinkNeighborLoader` is like. It imports nothing of this package.

So it can be put to PyG's own loaders, in an environment that has pyg-lib: see `tests/sampling/test_pygs_loaders.py`.
"""

import numpy as np
import torch
from torch_geometric.data import Data

PAIRS_TYPE = ("user", "buys", "item")


def _stores(data):
    if isinstance(data, Data):
        return {None: data}, {(None, None, None): data}
    return dict(data.node_items()), dict(data.edge_items())


def _times(name, edges, sources):
    """From when each edge may be sampled. Only `time` and `edge_time` come together."""
    own, of_nodes = ("edge_time", "time") if name in ("edge_time", "time") else (name, name)
    found = [edges[own]] if own and own.startswith("edge") and own in edges else []
    if of_nodes and not of_nodes.startswith("edge") and of_nodes in sources:
        found.append(sources[of_nodes][edges.edge_index[0]])
    return torch.stack(found).amax(0) if found else None


def _is_own_edge(kind, ends, pair):
    """For edges without times. The fixtures' pairs have other times than any edge."""
    is_forward = (ends == pair[:, None]).all(0) & (kind[1] in (None, "buys"))
    return is_forward | ((ends.flip(0) == pair[:, None]).all(0) & (kind[1] in (None, "rev_buys")))


def assert_form(data, batch, options, seed_times=None, hidden=None):
    """`seed_times` has one for each value of `batch.batch`, and `hidden` a pair whose edges that seed may not see."""
    (nodes, edges), (own_nodes, own_edges), name = _stores(data), _stores(batch), options.get("time_attr")
    for kind, store in own_nodes.items():
        assert torch.equal(store.x, nodes[kind].x[store.n_id]) and sum(store.num_sampled_nodes) == len(store.x)
        assert ("batch" in store) == bool(name or options.get("disjoint"))
        if name and seed_times is None and "batch_size" in store:
            seed_times = store.seed_time if "seed_time" in store else store[name][: store.batch_size]
    for kind, store in own_edges.items():
        graph, sources, targets = edges[kind], own_nodes[kind[0]], own_nodes[kind[2]]
        ends, (source_rows, target_rows) = graph.edge_index, store.edge_index
        assert torch.equal(torch.stack([sources.n_id[source_rows], targets.n_id[target_rows]]), ends[:, store.e_id])
        assert "edge_weight" not in graph or torch.equal(store.edge_weight, graph.edge_weight[store.e_id])
        assert "batch" not in targets or torch.equal(sources.batch[source_rows], targets.batch[target_rows])
        assert "batch" in targets or len(targets.n_id.unique()) == len(targets.n_id)
        assert len({*zip(target_rows.tolist(), store.e_id.tolist(), strict=True)}) == len(target_rows)
        times = _times(name, graph, nodes[kind[0]])
        fan_outs = options["num_neighbors"][kind] if isinstance(options["num_neighbors"], dict) else None
        rows, runs = np.cumsum([0, *targets.num_sampled_nodes]), np.cumsum([0, *store.num_sampled_edges])
        assert runs[-1] == len(target_rows)
        for hop, fan_out in enumerate(fan_outs or options["num_neighbors"]):
            run = slice(runs[hop], runs[hop + 1])
            assert ((target_rows[run] >= rows[hop]) & (target_rows[run] < rows[hop + 1])).all()
            assert (source_rows[run] < sum(sources.num_sampled_nodes[: hop + 2])).all()
            for row in range(rows[hop], rows[hop + 1]):
                allowed, drawn = ends[1] == targets.n_id[row], store.e_id[target_rows == row]
                allowed = allowed if times is None else allowed & (times <= seed_times[targets.batch[row]])
                if hidden is not None:
                    allowed &= ~_is_own_edge(kind, ends, hidden[:, targets.batch[row]])
                assert allowed[drawn].all() and len(drawn) == min(allowed.sum(), fan_out if fan_out >= 0 else np.inf)
                if options.get("temporal_strategy") == "last" and times is not None and len(drawn):
                    assert times[drawn].min() == times[allowed].topk(len(drawn)).values[-1]


def assert_pairs(data, batch, options, hides_own_edges=False):
    is_typed, mode, amount = not isinstance(data, Data), options["neg_sampling"], options["neg_amount"]
    graph, own = (data[PAIRS_TYPE], batch[PAIRS_TYPE]) if is_typed else (data, batch)
    sources, targets = (batch["user"], batch["item"]) if is_typed else (batch, batch)
    given, count = graph.edge_label_index[:, own.input_id], len(own.input_id)
    times = graph.edge_label_time[own.input_id] if options.get("time_attr") else None
    assert_form(data, batch, options, times, given if hides_own_edges and options.get("time_attr") == "born" else None)
    if mode == "triplet":
        rows, negatives = (sources.src_index, targets.dst_pos_index), targets.dst_neg_index
        assert negatives.shape == (count, amount) and "edge_label_index" not in own
        assert times is None or (torch.equal(sources.seed_time, times) and torch.equal(targets.seed_time, times))
    else:
        copies = 1 + amount * (mode == "binary")
        rows, negatives = own.edge_label_index[:, :count], own.edge_label_index[1, count:].view(-1, count).t()
        assert own.edge_label_index.shape == (2, copies * count)
        assert mode is None or own.edge_label.tolist() == [1] * count + [0] * count * amount
        assert times is None or torch.equal(own.edge_label_time, times.repeat(copies))
    assert torch.equal(torch.stack([sources.n_id[rows[0]], targets.n_id[rows[1]]]), given)
    assert (negatives < targets.num_sampled_nodes[0]).all()
    if "batch" in targets:
        assert torch.equal(targets.batch[negatives], torch.arange(count)[:, None].expand_as(negatives))
