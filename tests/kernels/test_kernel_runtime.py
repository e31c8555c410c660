"""Threads, forks, the disk cache and other processors."""

import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from sparse_cases import random_matrix

import scalegnn_kernels
from scalegnn_kernels import jit, spmm, threads, vectors


def _on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.fixture(params=["main thread", "other thread"])
def call(request):
    return _on_another_thread if request.param == "other thread" else lambda function, *args: function(*args)


def test_parts_run_at_once_on_as_many_threads_as_torch_has(call):
    torch.set_num_threads(2)
    meeting = threading.Barrier(2, timeout=60)

    def meet(part, parts):
        meeting.wait()
        return threading.get_ident()

    assert len(set(call(threads.launch, meet, 6))) == 2
    assert torch.get_num_threads() == 2


def test_error_in_a_part_reaches_the_caller(call):
    with pytest.raises(ZeroDivisionError):
        call(threads.launch, lambda part, parts: 1 / (part - 3), 6)


def test_two_threads_can_multiply_at_once():
    matrix, dense = random_matrix(200, 50, 5000), torch.randn(50, 7)
    expected = spmm(matrix, dense)

    def repeat():
        return all(torch.equal(spmm(matrix, dense), expected) for _ in range(50))

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(repeat)
        assert repeat() and other.result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_can_use_threads_after_its_parent_did():
    matrix, dense = random_matrix(200, 50, 5000), torch.randn(50, 7)
    expected = spmm(matrix, dense)
    _on_another_thread(spmm, matrix, dense)

    def check():
        assert np.array_equal(spmm(matrix, dense).numpy(), expected.numpy())

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


_MULTIPLY = """
import sys, torch
from scalegnn_kernels import Csr, product, spmm
dense = torch.randn(2, 71)
assert torch.equal(spmm(Csr(torch.tensor([0, 2]), torch.tensor([1, 0]), 2), dense)[0], dense.sum(0))
assert not {"lightning", "torch_geometric", "triton"} & set(sys.modules)
print("hit" if product.cpu.multiply_rows.stats.cache_hits else "miss")
"""


def _multiply_in_new_process(**environment):
    command = [sys.executable, "-c", _MULTIPLY]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120).strip()


def test_cache_serves_a_second_process_until_source_that_it_may_call_changes(tmp_path):
    copy = tmp_path / "scalegnn_kernels"
    shutil.copytree(Path(scalegnn_kernels.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    assert _multiply_in_new_process(**environment) == "miss"
    with (copy / "product" / "gpu.py").open("a") as file:
        file.write("# changed\n")
    assert _multiply_in_new_process(**environment) == "hit"
    with (copy / "vectors.py").open("a") as file:
        file.write("# changed\n")
    assert _multiply_in_new_process(**environment) == "miss"


def test_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", lambda self: os.mkdir(os.devnull))
    assert jit.kernel(lambda x: x + 1)(1) == 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
def test_product_is_right_on_a_processor_without_masked_loads(tmp_path):
    _multiply_in_new_process(NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2", NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.long
@pytest.mark.skipif("+avx2" not in vectors.FEATURES, reason="runs code for older x86 processors")
@pytest.mark.parametrize("features", ["+sse2", "+avx,+avx2,+fma"])
def test_dense_kernels_are_right_with_narrower_vectors(features, tmp_path):
    environment = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("row_pass", "dense", "moments")]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *files], env=os.environ | environment, check=True)
