"""Step: the time and memory of training on fresh samples of a quarter of the nodes, sampling included."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import graphs, models
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, now, peak_memory, reset_peak_memory, time_calls
from benchmarks.models import AfterStep, Batch
from benchmarks.products_like import CLASSES, FEATURES

TIME, MEMORY, TRAINING_MEMORY = "ms a step", "MB", "MB after loading"
SHARE = 1 / 4
STEPS = 4  # an epoch, so that the cost of starting one counts as often as it does in training
TOLERANCE = 1e-3  # Adam magnifies the rounding of gradients near zero

# Trains the model, with this dropout, on a graph that it has loaded.
Train = Callable[[float, AfterStep], None]


def run(options: Options) -> None:
    stores = {"path": graphs.stored(graphs.synthetic(options.nodes)), "tiny": graphs.stored(graphs.tiny())}
    sides = [Side("scalegnn", measure), Side("scalegnn, from a store", measure, stores)]
    sides.append(Side("Lightning and PyG", measure, {"library": "pyg"}))
    if options.device == "cpu":
        sides.append(Side("PyG with torch_sparse", measure, {"library": "torch_sparse"}, needs="sparse"))
        sides.append(Side("DGL", measure, {"library": "dgl"}, needs="dgl"))
    else:
        sides += [Side(f"{count} ranks sharing the GPU, Gloo", measure, ranks=count) for count in (2, 4)]
    sides.append(Side("dense products alone", dense_products))
    compare_steps("Step: samples of a quarter of the synthetic graph", sides, options)


def compare_steps(
    title: str, sides: list[Side], options: Options, tolerance: float = TOLERANCE, **arguments: Any
) -> dict[str, dict[str, float]]:
    arguments = {"path": graphs.synthetic(options.nodes), "tiny": graphs.tiny(), "device": options.device} | arguments
    return compare(title, sides, options, unit="", tolerance=tolerance, against_best=False, **arguments)


def measure(
    path: str, tiny: str, library: str = "scalegnn", share: float = SHARE, steps: int = STEPS, **settings: Any
) -> dict[str, Measurement]:
    """The same run on the tiny graph comes first: it compiles, and its peak is the zero of the memory."""
    load = functools.partial(LIBRARIES[library], **settings)
    check = first_losses(load(tiny, 1))
    reset_peak_memory()
    per_step(load(tiny, share), steps=1)
    on_tiny = peak_memory()

    train = load(path, share)
    loading, loaded = peak_memory(), reset_peak_memory()
    seconds = per_step(train, steps)
    cases = {TIME: Measurement(1000 * seconds, check), MEMORY: Measurement(max(loading, peak_memory()) - on_tiny)}
    # Ranks give up their own copies of an in-memory graph when training starts, which would hide as much growth.
    is_alone = "WORLD_SIZE" not in os.environ and not os.path.isdir(path)
    return cases | ({TRAINING_MEMORY: Measurement(peak_memory() - loaded)} if is_alone else {})


def per_step(train: Train, steps: int = STEPS, read: Callable[[], Any] = now) -> Any:
    """How much `read()` grows in a step, as the mean of those that follow the first."""
    readings = _after_steps(train, models.DROPOUT, steps + 1, lambda _: read())
    return (readings[-1] - readings[0]) / steps


def first_losses(train: Train) -> list[float]:
    """Without dropout or sampling, every side must give the same. The later ones depend on the gradients."""
    return _after_steps(train, 0, 3, float)


def dense_products(path: str, tiny: str, device: str) -> dict[str, Measurement]:
    """Each linear layer's output, weight gradient and input gradient (the first has none), into ready buffers."""
    rows, width = int(graphs.load_edges(path)[1] * SHARE), models.WIDTH
    products = []
    for inputs, outputs in [(FEATURES, width), *[(width, width)] * models.LAYERS, (width, CLASSES)]:
        shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
        x, weight, grad = (torch.rand(shape, device=device) for shape in shapes)
        products += [(x, weight.T), (grad.T, x), *([(grad, weight)] if products else [])]
    buffers = [left @ right for left, right in products]
    time, _ = time_calls(lambda: [torch.mm(*pair, out=out) for pair, out in zip(products, buffers, strict=True)])
    return {TIME: Measurement(time)}


def with_scalegnn(path: str, share: float, device: str, strategy: Any = None, model: str = "gcn") -> Train:
    from benchmarks.lightning_runs import datamodule, stored_datamodule

    batches = stored_datamodule(path, share) if os.path.isdir(path) else datamodule(graphs.load(path), share)
    return _in_trainer(batches, strategy or {}, device, model)


def with_pyg(path: str, share: float, device: str) -> Train:
    from torch_geometric.data import Data

    data = Data(**graphs.load(path)).to(device)
    return _in_trainer((data.subgraph(ids.to(device)) for ids in samples(data.num_nodes, share)), "auto", device)


def with_torch_sparse(path: str, share: float, device: str) -> Train:
    from torch_geometric.nn.conv.gcn_conv import GCNConv, gcn_norm
    from torch_sparse import SparseTensor

    graph = graphs.load(path)
    source, target = graph.pop("edge_index")
    adj_t = SparseTensor(row=target, col=source, sparse_sizes=(len(graph["y"]),) * 2)
    conv = functools.partial(GCNConv, normalize=False)  # once for each sample, not in each layer
    return _in_loop(graph, share, conv, lambda ids: gcn_norm(adj_t.saint_subgraph(ids)[0]))


def with_dgl(path: str, share: float, device: str) -> Train:
    import dgl

    class Conv(dgl.nn.GraphConv):
        def forward(self, x: Tensor, block: Any) -> Tensor:
            return super().forward(block, x)

    def cut(ids: Tensor) -> Any:
        return dgl.add_self_loop(dgl.node_subgraph(whole, ids.int(), store_ids=False).formats(["coo", "csr", "csc"]))

    graph = graphs.load(path)
    whole = dgl.graph(tuple(graph.pop("edge_index").int()), num_nodes=len(graph["y"])).formats("csr")
    return _in_loop(graph, share, functools.partial(Conv, allow_zero_in_degree=True), cut)


LIBRARIES = {"scalegnn": with_scalegnn, "pyg": with_pyg, "torch_sparse": with_torch_sparse, "dgl": with_dgl}


def _in_trainer(batches: Any, strategy: str | dict[str, Any], device: str, model: str = "gcn") -> Train:
    from benchmarks.lightning_runs import Classifier, fit

    return lambda dropout, after_step: fit(Classifier(MODELS[model](dropout)), batches, after_step, strategy, device)


def _in_loop(graph: dict[str, Tensor], share: float, conv: Callable[..., nn.Module], cut: Callable[..., Any]) -> Train:
    x, y, mask = graph["x"], graph["y"], graph["train_mask"]
    batches = (Batch(x.index_select(0, ids), cut(ids), y[ids], mask[ids]) for ids in samples(len(y), share))
    return lambda dropout, after_step: models.train(net(dropout, conv), batches, after_step)


def net(dropout: float = models.DROPOUT, conv: Callable[..., nn.Module] | None = None) -> nn.Module:
    if conv is None:  # DGL's environment has no PyG.
        from torch_geometric.nn import GCNConv as conv
    return models.with_fixed_weights(models.ResidualGCN(FEATURES, CLASSES, conv, dropout=dropout))


def transformer(dropout: float = models.DROPOUT) -> nn.Module:
    from lightning_scalegnn.models import NodeClassifier

    options = {"hidden_channels": models.ATTENTION_WIDTH, "heads": models.HEADS, "dropout": dropout}
    return models.with_fixed_weights(NodeClassifier(FEATURES, CLASSES, architecture="transformer", **options).net)


MODELS = {"gcn": net, "transformer": transformer}


def samples(num_nodes: int, share: float) -> Iterator[Tensor]:
    while True:
        yield from (ids.sort().values for ids in torch.randperm(num_nodes).tensor_split(round(1 / share)))


def _after_steps(train: Train, dropout: float, steps: int, read: Callable[[Tensor], Any]) -> list[Any]:
    readings = []

    def after_step(loss: Tensor) -> bool:
        readings.append(read(loss))
        return len(readings) >= steps

    train(dropout, after_step)
    return readings
