"""Work on a rank's rows that waits until its values are needed, so that it can be fused, or done for some rows only.

Nothing here communicates. So it does not matter when, or on which ranks, a node is computed.
"""

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.graph import Node, has_gradient, known
from lightning_scalegnn.lazy.kept import finish_step
from lightning_scalegnn.lazy.run import all_rows, can_select, first_rows, rows_at
from lightning_scalegnn.lazy.saved import may_defer, saving_for_writes
from lightning_scalegnn.lazy.writes import before_write
