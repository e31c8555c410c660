"""Groups a sparse matrix's rows so that those of a group name the same columns.

The rows stream by several times. Each joins the group that leads most of its columns, discounted by how full that
group is, and then votes for its group in those columns. Only a leader and its margin are kept for each column.
"""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.jit import as_array, kernel

_PASSES = 8
_MOST_GROUPS = 1024  # Their affinities are a square table.
_HIGHEST_MARGIN = 8  # A low ceiling lets a column forget the early passes.


def cluster_rows(matrix: Csr, groups: int) -> Tensor:
    """Each row's group, as int32. Groups are about equally large, and those with adjacent numbers share columns."""
    groups = min(groups, _MOST_GROUPS)
    labels = np.zeros(matrix.shape[0], np.int32)
    leaders, margins = np.full(matrix.num_cols, -1, np.int16), np.zeros(matrix.num_cols, np.int8)
    affinity = np.zeros((groups, groups), np.int64)
    for _ in range(_PASSES):
        affinity[:] = 0
        _stream(as_array(matrix.indptr), as_array(matrix.indices), labels, leaders, margins, affinity)
    return torch.from_numpy(_chain(affinity + affinity.T).argsort().astype(np.int32)[labels])


def _chain(affinity: np.ndarray) -> np.ndarray:
    """From the loneliest group, always on to the closest that is left."""
    np.fill_diagonal(affinity, 0)
    order = [int(affinity.sum(1).argmin())]
    while len(order) < len(affinity):
        affinity[:, order[-1]] = -1
        order.append(int(affinity[order[-1]].argmax()))
    return np.array(order)


@kernel
def _stream(
    indptr: np.ndarray,
    indices: np.ndarray,
    labels: np.ndarray,
    leaders: np.ndarray,
    margins: np.ndarray,
    affinity: np.ndarray,
) -> None:
    groups = len(affinity)
    room = np.full(groups, -(-len(labels) // groups), np.int64)
    votes, voted = np.zeros(groups, np.int64), np.empty(groups, np.int64)
    spare = 0
    for row in range(len(labels)):
        columns = indices[indptr[row] : indptr[row + 1]]
        count = 0
        for column in columns:
            leader = leaders[column]
            if leader >= 0:
                if votes[leader] == 0:
                    voted[count] = leader
                    count += 1
                votes[leader] += 1
        best, score = -1, 0
        for group in voted[:count]:
            if votes[group] * room[group] > score:
                best, score = group, votes[group] * room[group]
        if best < 0:
            spare = (spare + 1) % groups
            while room[spare] == 0:
                spare = (spare + 1) % groups
            best = spare
        labels[row] = best
        room[best] -= 1
        for group in voted[:count]:
            affinity[best, group] += votes[group]
            votes[group] = 0
        for column in columns:
            if margins[column] == 0:
                leaders[column] = best
            margins[column] = min(margins[column] + (1 if leaders[column] == best else -1), _HIGHEST_MARGIN)
