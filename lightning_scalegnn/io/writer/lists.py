"""Puts lists of ids into slot order."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from lightning_scalegnn.graph import slots_of
from lightning_scalegnn.graph.store.format import ArrayWriter, extend_bounds
from lightning_scalegnn.io.writer.sorter import Sorter


def write_lists(
    runs: Iterable[tuple[str, Tensor, Tensor]],
    arrays: Mapping[str, tuple[ArrayWriter, ArrayWriter]],
    num_nodes: int,
    scratch: Path,
) -> None:
    """Fill each attribute's values and bounds. All share one sort, so that memory does not grow with their number."""
    firsts = {name: position * num_nodes for position, name in enumerate(arrays)}
    sorter = Sorter(scratch, ("row",), (0, len(arrays) * num_nodes - 1))
    for name, ids, nodes in runs:
        records = np.empty(len(ids), [("row", np.int64), ("value", np.int64)])
        records["row"], records["value"] = firsts[name] + slots_of(nodes, num_nodes).numpy(), ids.numpy()
        sorter.add(records)
    for records in sorter.runs():
        starts = records["row"].searchsorted(list(firsts.values()))
        for (name, (values, bounds)), own in zip(arrays.items(), np.split(records, starts[1:]), strict=True):
            if len(own):
                slots = own["row"] - firsts[name]
                extend_bounds(bounds, int(slots[-1]), slots, values.rows)
                values.append(own["value"])
    for values, bounds in arrays.values():
        extend_bounds(bounds, num_nodes, np.empty(0, np.int64), values.rows)
