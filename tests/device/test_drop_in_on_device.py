"""`NeighborLoader` and `LinkNeighborLoader` on the simulated device give the host's batches and numbers."""

import lightning as L
import pytest
import torch
from torch.testing import assert_close

from lightning_scalegnn import LinkNeighborLoader, NeighborLoader, ScaleGNNStrategy
from support import graphs, simulated_ranks
from support.marks import long, needs_triton
from support.neighbourhoods import Seeds, timed
from support.training import QUIET

pytestmark = needs_triton

LOADERS = {
    "replaced": lambda data: NeighborLoader(data, [3, 2], batch_size=30, replace=True, seed=0, pin_memory=True),
    "in time": lambda data: NeighborLoader(data, [3, 2], data.train_mask, batch_size=30, time_attr="born", seed=0),
    "induced": lambda data: NeighborLoader(data, [2], batch_size=30, subgraph_type="induced", seed=0),
    "pairs": lambda data: LinkNeighborLoader(
        data, [3, 2], data.edge_index[:, :20], batch_size=9, exclude_seed_edges=True, neg_sampling_ratio=0.5, seed=0
    ),
    "disjoint pairs": lambda data: LinkNeighborLoader(
        data,
        [2],
        data.edge_index[:, :9],
        batch_size=9,
        disjoint=True,
        exclude_seed_edges=True,
        neg_sampling_ratio=0.5,
        seed=0,
    ),
}


@pytest.mark.parametrize("name", ["replaced", *long(*list(LOADERS)[1:])])
def test_each_attribute_stays_on_its_device_and_edges_there_are_sampled_there(name):
    def run():
        from support.simulated_device import DEVICE

        expected = [batch.to_dict() for batch in LOADERS[name](timed())]
        for moved in (["x", "y"], list(timed().keys())):
            loader = LOADERS[name](timed().to(DEVICE, *moved))
            batches = list(loader)
            on_device = {key for key, value in batches[0] if isinstance(value, torch.Tensor) and not value.is_cpu}
            assert on_device == {key for key in moved if "edge_label" not in key}
            assert_close([batch.cpu().to_dict() for batch in batches], expected, rtol=0, atol=0)
        assert (loader._index.residence.used > 0) == (name != "induced")

    simulated_ranks.run(1, run, triton=False)


def with_target(batch):
    batch.y = (torch.arange(67) % graphs.CLASSES)[batch.input_id]
    return batch


@pytest.mark.long
@pytest.mark.parametrize("options", [{"subgraph_type": "bidirectional"}, {"input_nodes": [0, 5, 0] * 9}], ids=str)
def test_trimming_on_a_device_reaches_all_sources_of_edges_that_follow_no_hops(options):
    def run():
        from support.simulated_device import SimulatedAccelerator

        def losses(**given):
            torch.manual_seed(0)
            module = Seeds()
            loader = NeighborLoader(
                graphs.directed(), [2, 2, 2], batch_size=9, seed=0, transform=with_target, **options
            )
            L.Trainer(**QUIET | {"max_steps": 2} | given).fit(module, loader)
            return module.losses

        on_device = losses(accelerator=SimulatedAccelerator(), devices=1, strategy=ScaleGNNStrategy(strict=True))
        assert_close(on_device, losses(), rtol=1e-4, atol=1e-5)

    simulated_ranks.run(1, run, triton=False)
