"""The columns' moments in Numba."""

import numpy as np

from scalegnn_kernels.jit import kernel
from scalegnn_kernels.threads import even_range
from scalegnn_kernels.vectors import widen

# Each block has its own sums, so that the result does not depend on the number of threads.
BLOCK_ROWS = 1024


@kernel
def sum_deviations(x: np.ndarray, pivot: np.ndarray, sums: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(sums), part, parts)
    for block in range(start, stop):
        first, second = sums[block, 0], sums[block, 1]
        for row in range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, len(x))):
            for column in range(x.shape[1]):
                deviation = widen(x[row, column]) - pivot[column]
                first[column] += deviation
                second[column] += deviation * deviation
