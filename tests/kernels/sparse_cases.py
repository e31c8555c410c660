"""Random sparse matrices, and their dense twins."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from scalegnn_kernels import Csr

repeatable = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def random_matrix(rows, cols, nnz, dtype=None):
    """Unsorted columns, duplicates and empty rows; ones if there is no `dtype`."""
    nnz = nnz if rows and cols else 0
    matrix, _ = Csr.from_coo(torch.randint(max(rows, 1), (nnz,)), torch.randint(max(cols, 1), (nnz,)), (rows, cols))
    return matrix if dtype is None else matrix.with_values(torch.randn(nnz, dtype=dtype))


@st.composite
def matrices(draw, max_size=12):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    rows, cols = draw(st.integers(0, max_size)), draw(st.integers(0, max_size))
    return random_matrix(rows, cols, draw(st.integers(0, 8 * max_size)), draw(st.sampled_from([None, torch.float32])))


def to_dense(matrix):
    """In fp64, and differentiable."""
    row = torch.repeat_interleave(matrix.indptr.diff())
    zeros = row.new_zeros(matrix.shape, dtype=torch.float64)
    values = zeros.new_ones(matrix.nnz) if matrix.values is None else matrix.values.double()
    return zeros.index_put((row, matrix.indices.long()), values, accumulate=True)


def assert_equals_dense(got, expected):
    """Equal to an fp64 reference, up to the rounding of a short fp32 sum."""
    torch.testing.assert_close(got.double(), expected.double(), rtol=1e-5, atol=2e-5)
