"""Row-wise work on edges, with its gathers and reductions, on one chunk at a time. Nothing communicates."""

from lightning_scalegnn.ops.edgewise.chunks import Chunk, Ends, Reduction
from lightning_scalegnn.ops.edgewise.passes import Access
from lightning_scalegnn.ops.edgewise.program import CHUNK, Program
