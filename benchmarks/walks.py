"""Walks: an epoch of metapath walks with their negatives and windows, against PyG's `MetaPath2Vec`."""

from torch_geometric.nn import MetaPath2Vec

from benchmarks import graphs
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, time_calls
from lightning_scalegnn import ScaleGNNDataModule, Walks
from lightning_scalegnn.datasets import read_npz

METAPATH = [("user", "to", "item"), ("item", "rev_to", "user")]
WALKS, BATCH_SIZES = Walks(METAPATH, walk_length=50, context_size=7, walks_per_node=5), (128, 2048)


def run(options: Options) -> None:
    for path in graphs.real(options.data, "gowalla").values():
        sides = [Side("scalegnn", measure), Side("PyG", measure, {"is_peer": True})]
        compare("Walks on gowalla: five of 50 steps from each user", sides, options, "µs a walk", 0.01, path=path)


def measure(path: str, is_peer: bool = False) -> dict[str, Measurement]:
    data, cases = read_npz(path), {}
    for size in BATCH_SIZES:
        if is_peer:
            loader = MetaPath2Vec(data.edge_index_dict, 1, **vars(WALKS)).loader(batch_size=size, shuffle=True)
        else:
            loader = ScaleGNNDataModule(data, size, walks=WALKS).train_dataloader()
        time, _ = time_calls(lambda loader=loader: sum(len(positives) for positives, _ in loader))
        sums = [sum(float(batch[part].sum()) for batch in loader) for part in (0, 1)]
        cases[f"{size} starts a batch"] = Measurement(
            1000 * time / (data["user"].num_nodes * WALKS.walks_per_node), sums
        )
    return cases
