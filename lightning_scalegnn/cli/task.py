"""What a graph asks of a node classifier, found before any rank starts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.cli.mistakes import Mistake
from lightning_scalegnn.datamodule import ScaleGNNDataModule


def sizes(datamodule: ScaleGNNDataModule) -> dict[str, Any]:
    """`in_channels`, `out_channels` and `multilabel`, as far as the graph tells."""
    x, y = _attribute(datamodule, "x"), _attribute(datamodule, "y")
    found: dict[str, Any] = {} if x is None or x.ndim != 2 else {"in_channels": x.size(1)}
    if y is not None and y.ndim == 2 and y.size(1) > 1:
        found |= {"out_channels": y.size(1), "multilabel": True}
    elif y is not None:
        found |= {"out_channels": max(int(y.double().nan_to_num(0, 0, 0).max()) + 1, 2), "multilabel": False}
    return found


def require(datamodule: ScaleGNNDataModule, splits: Iterable[str], options: Any) -> None:
    """Refuse a graph on whose `splits` a NodeClassifier with these options cannot be scored."""
    x = _attribute(datamodule, "x")
    if x is None or x.ndim != 2:
        found = "no `x`" if x is None else f"an `x` of shape {list(x.shape)}"
        raise Mistake(f"The graph has {found}, but the classifier needs features of shape [num_nodes, features].")
    if x.size(1) != options["in_channels"]:
        raise Mistake(f"The graph has {x.size(1)} features, but the model takes {options['in_channels']}.")
    for split in splits:
        y, mask = _attribute(datamodule, "y"), _attribute(datamodule, f"{split}_mask")
        if y is None:
            raise Mistake("The graph has no labels `y`, which the classifier needs. Add them to the file.")
        if mask is None or mask.dtype != torch.bool or mask.ndim != 1 or not mask.any():
            raise Mistake(
                f"The classifier needs a flat boolean `{split}_mask` that selects some nodes, and the graph has none. "
                f"Add one to the file, or pass `--data.input_{split}_nodes`."
            )
        _check_labels(y[mask].double(), split, options["out_channels"], bool(options["multilabel"]))


def has_nodes(datamodule: ScaleGNNDataModule, split: str) -> bool:
    mask = _attribute(datamodule, f"{split}_mask")
    return mask is not None and bool(mask.any())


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


def _attribute(datamodule: ScaleGNNDataModule, name: str) -> Tensor | None:
    attribute = datamodule._graph.attributes.get(name)
    return attribute.value if attribute is not None and isinstance(attribute.value, Tensor) else None
