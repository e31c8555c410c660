"""Whether a sparse pattern on the host is its own transpose, in one pass that writes nothing."""

import numpy as np
from torch import Tensor

from scalegnn_kernels.hashing import stream
from scalegnn_kernels.jit import as_array, kernel
from scalegnn_kernels.threads import count_parts, launch, row_range


def is_symmetric(indptr: Tensor, indices: Tensor, num_cols: int) -> bool:
    """Whether each entry comes as often as its mirror image.

    An entry above the diagonal adds a 64-bit hash of its ends to a sum, and one below subtracts it. So this errs only
    as a checksum of that length does.
    """
    if len(indptr) - 1 != num_cols:
        return False
    sums = launch(_imbalance, count_parts(2 * len(indices)), as_array(indptr), as_array(indices))
    return sum(map(int, sums)) % 2**64 == 0


@kernel
def _imbalance(indptr: np.ndarray, indices: np.ndarray, part: int, parts: int) -> np.uint64:
    start, stop = row_range(indptr, part, parts)
    total = np.uint64(0)
    for row in range(start, stop):
        for entry in range(indptr[row], indptr[row + 1]):
            col = np.int64(indices[np.uint64(entry)])
            sign = np.int64(col > row) - np.int64(col < row)
            total += np.uint64(sign) * stream(stream(np.uint64(1), min(row, col)), max(row, col))
    return total
