"""The sharded tensor and its rules."""

from lightning_scalegnn.tensor import bypass, rules  # The imports register them.
from lightning_scalegnn.tensor.cache import CacheKey, TensorCache
from lightning_scalegnn.tensor.layout import Layout, Runs, Selection
from lightning_scalegnn.tensor.redistribute import on_rows, shard, share, whole
from lightning_scalegnn.tensor.route import Route, checked_positions
from lightning_scalegnn.tensor.sharded import NoRule, ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.sparse import ShardedAdjacency
