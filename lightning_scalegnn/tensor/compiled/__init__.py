"""Runs the row-wise calls of a part under `torch.compile` as one compiled function of this rank's rows."""

from lightning_scalegnn.tensor.compiled.program import RowProgram, Runner
from lightning_scalegnn.tensor.compiled.tape import Tape
