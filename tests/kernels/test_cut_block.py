import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_cases import matrices, random_matrix, repeatable

from scalegnn_kernels import Csr, cut_block

shares = st.sampled_from([0.0, 0.3, 0.8, 1.0])


@repeatable
@given(graph=matrices(max_size=200), row_share=shares, col_share=shares)
def test_block_is_the_submatrix_in_entry_order(graph, row_share, col_share):
    row_mask, col_mask = torch.rand(graph.shape[0]) < row_share, torch.rand(graph.shape[1]) < col_share
    rows, cols = row_mask.nonzero()[:, 0], col_mask.nonzero()[:, 0]

    block, entries = cut_block(graph, rows, cols, with_entries=True)

    assert (block.shape, block.values, block.indices.dtype) == ((len(rows), len(cols)), None, torch.int32)
    assert torch.equal(entries, (row_mask[graph.row_indices()] & col_mask[graph.indices]).nonzero()[:, 0])
    assert torch.equal(rows[block.row_indices()], graph.row_indices()[entries])
    assert cols[block.indices].tolist() == graph.indices[entries].tolist()
    plain, no_entries = cut_block(graph, rows, cols)
    assert no_entries is None and torch.equal(plain.indptr, block.indptr) and torch.equal(plain.indices, block.indices)


def test_whole_graph_is_not_copied():
    graph = random_matrix(5, 6, 20, torch.float32)
    block, _ = cut_block(graph, torch.arange(5), torch.arange(6))
    assert block.indptr is graph.indptr and block.indices is graph.indices and block.values is None


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_read_only_map_with_more_entries_than_int32_counts(tmp_path):
    path, skipped = tmp_path / "indices", 2**31 + 5
    with path.open("wb") as file:
        file.seek(4 * skipped)  # a hole, which takes no disk
        file.write(np.array([2, 0, 1], np.int32).tobytes())
    graph = Csr(torch.tensor([0, skipped, skipped + 3]), torch.from_numpy(np.memmap(path, np.int32, "r")), 3)

    block, entries = cut_block(graph, torch.tensor([1]), torch.tensor([1, 2]), with_entries=True)

    assert (block.indices.tolist(), entries.tolist()) == ([1, 0], [skipped, skipped + 2])
    path.unlink()


@pytest.mark.parametrize(("ids", "error"), [([2, 1], ValueError), ([1, 1], ValueError), ([0, 5], IndexError)])
def test_bad_ids_are_refused(ids, error):
    with pytest.raises(error, match="'cols'"):
        cut_block(random_matrix(5, 5, 20), torch.arange(5), torch.tensor(ids))
