import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from scalegnn_kernels import buffers, empty, release_buffers


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(buffers, "_pool", buffers.Pool())
    return buffers._pool


def rows(count):
    """1 KiB each."""
    return empty((count, 256), torch.float32, "cpu")


def held_bytes(pool):
    return pool.lent_bytes + sum(buffer.touched for buffer in pool.idle)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("shape", [(0, 5), (3, 5), (4001, 255)])
def test_result_is_an_ordinary_tensor(shape, dtype):
    out = empty(shape, dtype, "cpu")
    assert (out.shape, out.dtype, out._base, out.is_contiguous()) == (shape, dtype, None, True)
    assert out.untyped_storage().nbytes() == out.nbytes


@pytest.mark.parametrize("count", [3990, 4010])
def test_dead_buffer_serves_a_similar_size(count):
    rows(4000).fill_(7)
    assert rows(count)[0, 0] == 7


@pytest.mark.parametrize("alias", [lambda x: x[5:], torch.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage])
def test_buffer_is_not_reused_while_anything_refers_to_it(alias):
    first = rows(4000)
    address, kept = first.data_ptr(), alias(first)
    del first
    second = rows(4000)
    assert second.data_ptr() != address
    del kept
    assert rows(4000).data_ptr() == address


def test_pool_holds_little_more_than_the_peak(pool):
    for count in (16_000, 2_000, 9_000, 4_000, 12_000):
        live = [rows(count) for _ in range(32_000 // count)]
        assert held_bytes(pool) <= 1.125 * 32_000 * 1024
        del live
    release_buffers()
    assert held_bytes(pool) == 0


def test_a_step_of_several_sizes_soon_needs_no_new_buffer(pool):
    def step():
        for counts in ([5500], [3600, 3650], [5400, 3550]):
            live = [rows(count) for count in counts]
            del live

    pool.slack = 100
    step()
    pool.make = None
    for _ in range(3):
        step()
    assert held_bytes(pool) == (5500 + 3600 + 3650) * 1024


def test_threads_never_share_a_buffer():
    def work(value):
        return all(rows(1100).fill_(value)[::50].eq(value).all() for _ in range(50))

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(work, range(3)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_has_its_own_memory_even_if_the_pool_was_locked(pool):
    inherited = rows(2000).fill_(1)

    def write():
        inherited.numpy()[:] = rows(2000).numpy()[:] = 2

    child = multiprocessing.get_context("fork").Process(target=write)
    with pool.lock:
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and inherited.eq(1).all()
