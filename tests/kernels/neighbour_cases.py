"""Random graphs with each way of choosing their entries."""

from itertools import pairwise

import numpy as np
import torch

from scalegnn_kernels import Csr, mix
from scalegnn_kernels.neighbours import Choice, barring, hubs

COLUMNS, BARRED_COLUMN = 60, 7
FORMS = {
    "own": ("streams",),
    "shared": ("by_column", "repeats"),
    "weighted": ("by_column", "weights"),
    "in time": ("streams", "by_column", "times", "limits", "times_of_columns"),
    "weighted in time": ("streams", "weights", "times", "limits"),
    "latest": ("times", "limits", "latest"),
    "latest columns": ("times", "limits", "latest", "times_of_columns"),
    "in time, own": ("streams", "times", "limits"),
    "barred": ("streams", "by_column", "barred"),
    "barred, weighted": ("weights", "times", "limits", "barred"),
    "barred in time": ("streams", "times", "limits", "barred"),
    "barred latest columns": ("times", "limits", "latest", "times_of_columns", "barred"),
}


def random_choice(lengths, form, fan_out, seed, device="cpu"):
    rng, nnz, names = np.random.default_rng(seed), sum(lengths), FORMS[form]
    graph = Csr(torch.tensor(np.cumsum([0, *lengths])), torch.tensor(rng.integers(COLUMNS, size=nnz)).int(), COLUMNS)
    if "barred" in names:
        graph.indices[::3] = BARRED_COLUMN
    rows, first_time = rng.integers(len(lengths), size=5), [-(2**63), 0, 2**63 - 20][seed % 3]
    values = {
        "streams": rng.integers(2**40, size=5),
        "repeats": rng.random(nnz) < 0.5,
        "weights": (rng.integers(4, size=nnz) ** 8 / 7).astype(np.float32),
        "times": first_time + rng.integers(3, 17, size=COLUMNS if "times_of_columns" in names else nnz),
        "limits": first_time + rng.integers(20, size=5),
    }
    options = {name: torch.tensor(values[name]).to(device) if name in values else True for name in names}
    times, of_columns = torch.tensor(values["times"]) if "times" in names else None, "times_of_columns" in names
    timeline = None if times is None else hubs.timeline(graph, times, of_columns)
    if timeline is not None:
        options["timeline"] = hubs.Timeline(*(tensor.to(device) for tensor in timeline))
    if "barred" in names:  # Each list also has entries of another row, which must not count.
        others = (rows + 1) % len(lengths) if len(lengths) > 1 else np.full(5, -1)
        at = torch.tensor(np.stack([others, rows], 1)), torch.tensor([[BARRED_COLUMN + 1, BARRED_COLUMN]] * 5)
        limits, own_times = torch.tensor(values["limits"]), None if of_columns else times
        barred = barring.find(graph, *at, limits, own_times, times, of_columns, timeline)
        options["barred"] = barring.Barred(*(tensor.to(device) for tensor in barred))
        options["lists"] = torch.arange(5, device=device)
    return graph.to(device), torch.tensor(rows).to(device), Choice(fan_out, mix(seed), **options)


def chosen_lists(chosen):
    entries = chosen.entries.tolist()
    return [entries[start:end] for start, end in pairwise(chosen.indptr.tolist())]
