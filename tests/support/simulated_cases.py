"""What the cases in `support.cases` need in order to run on the simulated device."""

from functools import cache, partial

import pytest
import torch

from lightning_scalegnn.paging import Offloader
from support.shards import make_grid

DEVICE = "sim:0"
# Cases that fail on this device without the product too, by the start of their names.
UNSUPPORTED = {
    "x.tolist(), y.numpy()": "No device's tensors become NumPy arrays.",
    "y == np.arange(n)": "No device's tensors mix with NumPy arrays.",
    "torch.sparse.mm(": "The simulated device has no sparse tensors.",
    "utils.to_torch_coo_tensor(": "The simulated device has no sparse tensors.",
    "nn.LazyBatchNorm1d": "The simulated device has no lazy parameters.",
    "nn.Sequential(nn.Linear(11, 12), nn.Unflatten(1, (4, 3)), nn.Conv1d": "The simulated device has no convolution.",
    "nn.GRUCell": "The simulated device has no GRU cell.",
    "GatedGraphConv": "The simulated device has no GRU cell.",
    "MeshCNNConv": "PyG makes its messages on the host, whatever the device.",
}


class TorchOnDevice:
    """The name `torch` in a case's source. A default device would also hide what the product makes on the host."""

    def __getattr__(self, name):
        value = getattr(torch, name)
        return partial(value, device=DEVICE) if name in ("arange", "ones", "zeros", "tensor") else value


@cache
def kept_grid(axes, budget):
    def offloader(budget, folder):
        return Offloader.of(budget, torch.device(DEVICE), folder)

    return make_grid(axes, budget, offloader, DEVICE)


def skip_if_unsupported(name):
    for start, reason in UNSUPPORTED.items():
        if name.startswith(start):
            pytest.skip(reason)
