import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sparse_cases import repeatable

from scalegnn_kernels import mix, permute, threads

keys = st.integers(0, 2**64 - 1)


@pytest.mark.parametrize("size", [0, 1, 2, 5, 1024, 1025, 70_001])
def test_every_id_appears_once(device, size):
    ids = torch.arange(size, device=device)
    assert torch.equal(permute(ids, size, key=size).sort().values, ids)


@repeatable
@given(bits=st.integers(0, 62), key=keys, data=st.data())
def test_inverse_undoes_it(bits, key, data):
    size = data.draw(st.integers(2**bits // 2 + 1, 2**bits))
    values = torch.randint(size, (7, 5)).T
    moved = permute(values, size, key)
    assert moved.min() >= 0 and moved.max() < size
    assert torch.equal(permute(moved, size, key, inverse=True), values)


def test_outputs_never_change():
    """Stored graphs depend on them."""
    assert mix() == 13020603013274838756
    assert mix(1, -2, 2**70) == 998779462109916619
    assert permute(torch.arange(5), 5, 0).tolist() == [4, 0, 2, 1, 3]
    assert permute(torch.arange(4), 245_000, 7).tolist() == [100567, 25238, 172279, 2075]
    assert permute(torch.arange(2), 2**62, 2**64 - 1).tolist() == [1616720639520909422, 2315093667937451486]


@pytest.mark.parametrize("size", [5, 19, 101, 1024])
def test_pairs_share_a_chunk_as_often_as_by_chance(size, monkeypatch):
    monkeypatch.setattr(threads, "MIN_PART_WORK", 10**6)
    trials, ids = 4000, torch.arange(min(size, 101))
    chunks = np.stack([permute(ids, size, key).numpy() * 3 // size for key in range(trials)])
    lengths = np.bincount(np.arange(size) * 3 // size)

    def assert_by_chance(frequencies, p):
        assert np.abs(frequencies - p).max() < 5 * np.sqrt(p * (1 - p) / trials)

    assert_by_chance((chunks == 0).mean(0), lengths[0] / size)
    together = (chunks[:, :, None] == chunks[:, None, :]).mean(0)[np.triu_indices(len(ids), 1)]
    assert_by_chance(together, (lengths * (lengths - 1)).sum() / (size * (size - 1)))


def test_mix_tells_similar_sequences_apart():
    sequences = [(), (0,), (0, 0), (1,), (-1,), (2**64 - 1,), (2**64,), (1, 2), (2, 1), (0x12,), (10**5000,)]
    hashes = {mix(*sequence) for sequence in sequences}
    assert len(hashes) == len(sequences) and all(0 <= value < 2**64 for value in hashes)


@pytest.mark.parametrize("value", [-1, 5])
def test_value_out_of_range_is_refused(value):
    with pytest.raises(IndexError, match=rf"{value}, .*\[0, 5\)"):
        permute(torch.tensor([0, value]), 5, 0)
