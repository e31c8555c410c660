"""What each torch function does with sharded arguments. Importing a module registers its rules."""

from lightning_scalegnn.tensor.rules import (
    autograd,
    bags,
    convert,
    edgewise,
    filling,
    fusion,
    index,
    join,
    linear,
    loss,
    matrices,
    norm,
    pointwise,
    random,
    reduce,
    row_maps,
    scatter,
    shape,
)
