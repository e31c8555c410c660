"""Which nodes and edges each step gets, and each rank's share of them. Nothing here communicates."""

from lightning_scalegnn.sampling.links import Pairs, PairsKey
from lightning_scalegnn.sampling.local_batch import GridRank, LocalBatch, LocalNodes, Sampler
from lightning_scalegnn.sampling.neighbours import NeighbourSampler
from lightning_scalegnn.sampling.resident import Residence
from lightning_scalegnn.sampling.sample import Sample
from lightning_scalegnn.sampling.subgraph import LocalSubgraph
from lightning_scalegnn.sampling.uniform import UniformSampler
from lightning_scalegnn.sampling.walks import WalkSampler
