"""The op table: for each op, its kernel and the rows that it needs of its inputs."""

from typing import NamedTuple

from lightning_scalegnn.lazy import chunked, kernels
from lightning_scalegnn.lazy.graph import Needs, Op, never_run
from lightning_scalegnn.ops.edgewise import Reduction

# Row by row.
LINEAR = Op("linear", kernels.linear, Needs.SAME, is_cheap=True)
ROW_PASS = Op("row pass", kernels.row_pass, Needs.SAME, is_cheap=True)
CAST = Op("cast", kernels.cast, Needs.SAME, is_cheap=True)
SOFTMAX = Op("softmax", kernels.softmax, Needs.SAME, is_cheap=True)
DROPOUT = Op("dropout", kernels.dropout, Needs.SAME, in_own_dims=True)
TORCH = Op("torch", kernels.torch_call, Needs.SAME, in_own_dims=True)

# Views share the memory of their input, so all of that is computed.
RESHAPE = Op("reshape", kernels.reshape, Needs.ALL, in_own_dims=True, is_view=True)
EXPAND = Op("expand", kernels.expand, Needs.ALL, in_own_dims=True, is_view=True)
# Its attributes are the columns of the last dim, if it takes a run of those and all of the other dims.
COLUMNS = Op("columns", kernels.columns, Needs.ALL, in_own_dims=True, is_view=True)
DETACH = Op("detach", kernels.detach, Needs.ALL, in_own_dims=True, is_view=True, passes_gradient=False)

# On a block. Only where no transfer follows, since a node must not communicate.
PRODUCT_AT = Op("product", kernels.product_at, Needs.SOURCES)
PRODUCT = Op("product", kernels.product, Needs.SOURCES, at_rows=PRODUCT_AT)
EXTREMES = Op("extremes", kernels.extremes, Needs.SOURCES)
ATTENTION = Op("attention", kernels.attention, Needs.TARGETS_THEN_SOURCES)

# Between nodes and edges. `passes/edges.py` makes programs of them.
GATHER = Op("gather", never_run, Needs.ALL, has_ends=True)
SCATTER = Op("scatter", never_run, Needs.ALL, has_ends=True)

# Without rows to read.
ZEROS = Op("zeros", kernels.zeros, Needs.ALL)
ASSEMBLED = Op("assembled selections", kernels.assembled, Needs.ALL)

# Only passes make these.
SELECT = Op("select", kernels.select, Needs.ALL)
FORK = Op("all rows and the selected ones", kernels.fork, Needs.ALL)
MERGED_PRODUCT = Op("product between merged weights", kernels.merged_product, Needs.SOURCES)
WEIGHT_COLUMNS = Op("columns of a weight", kernels.weight_columns, Needs.ALL)
WEIGHT_ROWS = Op("rows of a weight", kernels.weight_rows, Needs.ALL)
NEW_TAP = Op("tap", kernels.new_tap, Needs.ALL)
PROGRAM = Op("in chunks of edges", chunked.run_program, Needs.ALL)
RESULT = Op("result", kernels.result, Needs.ALL)

# Only a program has these. They take the chunk as their first input.
FORMULA = Op("one kernel", chunked.run_formula, Needs.ALL)
SPREAD = Op("spread to the edges", kernels.spread, Needs.ALL)
REDUCE = Op("reduce", kernels.reduce, Needs.ALL)
RECTIFIED_SUM = Op("sum of relu of sum", kernels.rectified_sum, Needs.ALL)
LINEAR_AFTER_SUM = Op("linear after the sum", kernels.linear_after_sum, Needs.ALL)

# Only a program has these, too.
ADD = Op("add", kernels.add, Needs.SAME)
ROW_PASS_IN_TORCH = Op("row pass", kernels.row_pass_in_torch, Needs.SAME)
SOME_COLUMNS = Op("columns", kernels.some_columns, Needs.SAME)
TAP = Op("tapped", kernels.tapped, Needs.SAME)

STAGE_ORDER = ("bias", "norm", "activation", "dropout", "residual")  # in which one row pass applies them


class EdgeIndexing(NamedTuple):
    """The attributes of a gather or a scatter."""

    is_dense: bool  # whether there are at least two edges for each row
    how: Reduction | None = None
