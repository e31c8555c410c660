"""What a graph asks of a model, found before any rank starts."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from jsonargparse import Namespace
from torch import Tensor

from lightning_scalegnn.cli.mistakes import Mistake
from lightning_scalegnn.graph import AnyGraph, Graph, Kind, TypedGraph, node_sets
from lightning_scalegnn.graph.splits import mask_of
from lightning_scalegnn.sampling import WalkSampler

_RUN = 1 << 20  # The labels of a store are read in runs.
MAX_CLASSES = 10_000_000  # unless the graph has more nodes


def sizes(graph: Graph) -> dict[str, Any]:
    """`in_channels`, `out_channels` and `multilabel`, as far as the graph tells."""
    x, y = _features(graph), graph.tensor("y")
    found = {} if x is None or x.ndim != 2 else {"in_channels": x.size(1)}
    if y is not None and y.ndim == 2 and y.size(1) > 1:
        found |= {"out_channels": y.size(1), "multilabel": True}
    elif y is not None and y.ndim:
        highest = max(int(run.double().nan_to_num(0, 0, 0).max()) for run in y.split(_RUN))
        found |= {"out_channels": max(highest + 1, len(graph.class_names or ()), 2), "multilabel": False}
    return found


def encoding(graph: AnyGraph) -> dict[str, object]:
    """Only the ready-made models are given this. A store of 0.1.0 asks for none of it."""
    sets = node_sets(graph)
    counts = {key: nodes.columns.counts() for key, nodes in sets.items() if nodes.columns and nodes.columns.categories}
    found: dict[str, object] = {"categories": counts.get(None, counts or None)}
    if any(nodes.columns for nodes in sets.values()):
        found["standardize"] = True
    elif any(nodes.has_gaps for nodes in sets.values()):
        found["standardize"] = False
    return found


def prediction(graph: AnyGraph, labelled: Graph | None, given: Namespace) -> dict[str, object]:
    """What the ready-made classifiers need beyond `sizes`."""
    found: dict[str, object] = {}
    if isinstance(graph, Graph) and _features(graph) is None:
        found["in_channels"] = 0
    if labelled is not None and (y := labelled.tensor("y")) is not None and y.ndim:
        regression = _holds_numbers(labelled, y) if given["regression"] is None else given["regression"]
        if regression and not given["multilabel"]:
            found |= {"regression": True, "out_channels": y[0].numel(), "multilabel": False}
    return found


def _holds_numbers(graph: Graph, y: Tensor) -> bool:
    """A table's classes are integers. Elsewhere they may be floats, so that NaN can mark a node without one."""
    if not y.is_floating_point():
        return False
    return graph.columns is not None or any((run.double().frac().abs() > 0).any() for run in y.split(_RUN))


def check_classes(graph: Graph, classes: int, advice: str = "") -> None:
    """Before `sizes` gives a model its outputs. Until then a large `y` may be a target of regression."""
    limit = max(MAX_CLASSES, graph.num_nodes)
    if classes > limit:
        raise Mistake(
            f"`y` holds the label {classes - 1}, but classes must be numbered from 0 to at most {limit - 1:,}, since "
            "the model gets an output for each. Renumber them, as `y.unique(return_inverse=True)` does, and give -1 "
            f"to nodes without one.{advice}"
        )


def structure(graph: AnyGraph, walker: WalkSampler | None) -> dict[str, object]:
    """`num_nodes`, `slots` and, for a typed graph, `edge_types` and `in_channels`. With walks, of their types alone."""
    walked = None if walker is None else walker.node_types
    num_nodes, lists, in_channels = {}, {}, {}
    for node_type, nodes in node_sets(graph).items():
        if walked is None or node_type in walked:
            num_nodes[node_type] = nodes.num_nodes
            lists[node_type] = [name for name, (kind, *_) in nodes.attributes.items() if kind is Kind.LISTS]
            if (x := nodes.tensor("x")) is not None and x.ndim == 2:
                in_channels[node_type] = x.size(1)
    if isinstance(graph, Graph):
        return {"num_nodes": graph.num_nodes, "slots": lists[None]}
    edge_types = [list(edge_type) for edge_type in graph.relations]
    return {"num_nodes": num_nodes, "slots": lists, "edge_types": edge_types, "in_channels": in_channels}


def labelled_type(graph: TypedGraph, named: str | None) -> str | None:
    types = [node_type for node_type, nodes in graph.nodes.items() if nodes.tensor("y") is not None]
    return named if named in types else types[0] if len(types) == 1 and named is None else None


def require(graph: Graph, splits: Iterable[str], options: Mapping[str, Any] | Namespace) -> None:
    """Refuse a graph on whose `splits` a NodeClassifier with these options cannot be scored."""
    x, width = _features(graph), options.get("in_channels")
    if width != 0 and (x is None or x.ndim != 2):
        found = "no `x`" if x is None else f"an `x` of shape {list(x.shape)}"
        raise Mistake(f"The graph has {found}, but the classifier needs features of shape [num_nodes, features].")
    if width != 0 and x is not None and x.size(1) != width:
        raise Mistake(f"The graph has {x.size(1)} features, but the model takes {width}.")
    if width == 0 and not options.get("categories") and options.get("num_nodes") != graph.num_nodes:
        raise Mistake(
            f"The model has an embedding for each of {options.get('num_nodes')} nodes, but the graph has "
            f"{graph.num_nodes}. Fit it on this graph."
        )
    weights = graph.tensor("edge_weight") if "gcn" in options.get("architecture", "gcn") else None
    if weights is not None and weights.numel() and weights.min() < 0:
        warnings.warn(
            f"`edge_weight` holds {float(weights.min()):g}, and a GCN gives NaN where a node's weights have a negative "
            "sum. Leave the weights out, or pass `--model.architecture sage`.",
            stacklevel=1,
        )
    require_labels(graph, splits, options)


def require_labels(graph: Graph, splits: Iterable[str], options: Mapping[str, Any] | Namespace) -> None:
    for split in splits:
        y, mask = graph.tensor("y"), mask_of(graph, split)
        if y is None:
            raise Mistake("The graph has no labels `y`. Add them to the file, or convert with `--label-columns`.")
        if graph.attributes["y"].kind is not Kind.NODE:
            raise Mistake(f"`y` has shape {list(y.shape)}, but the classifier needs a label for each node.")
        if mask is not None and mask.ndim == 2:
            raise Mistake(
                f"`{split}_mask` has a column for each of {mask.size(1)} splits, but the model trains on one. Keep "
                "one with `scalegnn convert SOURCE OUT --split 0`."
            )
        if mask is None or not mask.any():
            raise Mistake(
                f"The classifier needs a flat boolean `{split}_mask` that selects some nodes, and the graph has none. "
                f"Make one with `scalegnn convert --random-split 0.6,0.2,0.2`, or pass `--data.input_{split}_nodes`."
            )
        for run, selected in zip(y.split(_RUN), mask.split(_RUN), strict=True):
            if options.get("regression"):
                _check_targets(run[selected], split, options["out_channels"])
            else:
                _check_labels(run[selected].double(), split, options["out_channels"], bool(options["multilabel"]))


def _check_targets(y: Tensor, split: str, outputs: int) -> None:
    if y.ndim > 2 or y.shape[1:].numel() != outputs:
        raise Mistake(f"A node's `y` has shape {list(y.shape[1:])}, but the model predicts {outputs} numbers.")
    if not y.isfinite().all():
        raise Mistake(f"A node of `{split}_mask` has no finite `y`. Leave nodes without one out of the mask.")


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
            f"{highest}. Leave nodes without a label out of the mask, or pass `--model.regression true`."
        )
