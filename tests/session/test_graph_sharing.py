"""The ranks of a host share one copy of a graph, whatever each has kept of an earlier run."""

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.session.sharing import share_on_host
from support import graphs
from support.shards import on_ranks


def test_ranks_keep_step_if_only_one_still_has_the_shared_graph():
    def share(grid):
        everyone = grid.world.everyone
        graph = ScaleGNNDataModule(graphs.directed(), 20).train_dataloader().source.graph
        graph.is_shared = everyone.rank == 0
        share_on_host(graph, everyone, [0, 1])
        return everyone.all_gather_object((everyone.rank, graph.is_shared))

    assert on_ranks((2, 1, 1), share) == [[(0, True), (1, True)]] * 2
