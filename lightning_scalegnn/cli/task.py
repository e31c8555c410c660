"""What a graph asks of a model, found before any rank starts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.cli.mistakes import Mistake
from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.typed import TypedGraph, node_sets
from lightning_scalegnn.sampling.walks import WalkSampler

_RUN = 1 << 20  # The labels of a store are read in runs.


def sizes(graph: Graph) -> dict[str, Any]:
    """`in_channels`, `out_channels` and `multilabel`, as far as the graph tells."""
    x, y = _features(graph), graph.tensor("y")
    found: dict[str, Any] = {} if x is None or x.ndim != 2 else {"in_channels": x.size(1)}
    if y is not None and y.ndim == 2 and y.size(1) > 1:
        found |= {"out_channels": y.size(1), "multilabel": True}
    elif y is not None:
        highest = max(int(run.double().nan_to_num(0, 0, 0).max()) for run in y.split(_RUN))
        found |= {"out_channels": max(highest + 1, len(graph.class_names or ()), 2), "multilabel": False}
    return found


def structure(graph: Graph | TypedGraph, walker: WalkSampler | None) -> dict[str, Any]:
    """`num_nodes`, `slots` and, for a typed graph, `edge_types` and `in_channels`. With walks, of their types alone."""
    walked = None if walker is None else walker.node_types
    nodes = {kind: part for kind, part in node_sets(graph).items() if walked is None or kind in walked}
    slots = {
        kind: [name for name, (of, *_) in part.attributes.items() if of is Kind.LISTS] for kind, part in nodes.items()
    }
    if isinstance(graph, Graph):
        return {"num_nodes": graph.num_nodes, "slots": slots[None]}
    return {
        "num_nodes": {kind: part.num_nodes for kind, part in nodes.items()},
        "slots": slots,
        "edge_types": [list(kind) for kind in graph.relations],
        "in_channels": {
            kind: x.size(1) for kind, part in nodes.items() if (x := part.tensor("x")) is not None and x.ndim == 2
        },
    }


def require(graph: Graph, splits: Iterable[str], options: Any) -> None:
    """Refuse a graph on whose `splits` a NodeClassifier with these options cannot be scored."""
    x = _features(graph)
    if x is None or x.ndim != 2:
        found = "no `x`" if x is None else f"an `x` of shape {list(x.shape)}"
        raise Mistake(f"The graph has {found}, but the classifier needs features of shape [num_nodes, features].")
    if x.size(1) != options["in_channels"]:
        raise Mistake(f"The graph has {x.size(1)} features, but the model takes {options['in_channels']}.")
    for split in splits:
        y, mask = graph.tensor("y"), graph.tensor(f"{split}_mask")
        if y is None:
            raise Mistake("The graph has no labels `y`, which the classifier needs. Add them to the file.")
        if mask is None or mask.dtype != torch.bool or mask.ndim != 1 or not mask.any():
            raise Mistake(
                f"The classifier needs a flat boolean `{split}_mask` that selects some nodes, and the graph has none. "
                f"Add one to the file, or pass `--data.input_{split}_nodes`."
            )
        for run, selected in zip(y.split(_RUN), mask.split(_RUN), strict=True):
            _check_labels(run[selected].double(), split, options["out_channels"], bool(options["multilabel"]))


def has_nodes(graph: Graph, split: str) -> bool:
    mask = graph.tensor(f"{split}_mask")
    return mask is not None and bool(mask.any())


def _features(graph: Graph) -> Tensor | None:
    return graph.tensor("x" if "x" in graph.attributes else "edge_attr")


def _check_labels(y: Tensor, split: str, outputs: int, multilabel: bool) -> None:
    if y.shape[1:] not in ([(outputs,)] if multilabel else [(), (1,)]):
        wanted = f"{outputs} labels" if multilabel else "one class"
        raise Mistake(f"A node's `y` has shape {list(y.shape[1:])}, but the model predicts {wanted}.")
    highest = 1 if multilabel else outputs - 1
    wrong = y[(y != y.round()) | (y < 0) | (y > highest)]
    if len(wrong):
        raise Mistake(
            f"A node of `{split}_mask` has the label {float(wrong[0]):g}, but labels must be whole numbers from 0 to "
            f"{highest}. Leave nodes without a label out of the mask."
        )
