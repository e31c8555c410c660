import pytest
import torch

from scalegnn_kernels import jit, threads
from scalegnn_kernels.gpu import guard


@pytest.fixture(params=["numba", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Each way to run an operation: kernels, the plain-torch path on the CPU, and a GPU's own way."""
    if request.param == "torch":
        monkeypatch.setattr(jit, "NUMBA_DEVICES", set())
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _split_small_work(monkeypatch):
    """Spread even tiny inputs over three threads, so that the borders between parts are tested."""
    before = torch.get_num_threads()
    monkeypatch.setattr(threads, "MIN_PART_WORK", 16)
    monkeypatch.setattr(guard, "MOST_WIDTHS", 10**6)  # Torch's forms must not take over from the kernels unseen.
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)
