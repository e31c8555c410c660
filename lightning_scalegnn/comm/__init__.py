"""The grid of ranks, its collectives with their adjoints, and gradient reduction."""

from lightning_scalegnn.comm.context import RunContext, Tier
from lightning_scalegnn.comm.grid import Grid, GridShape, World, even_bounds, even_counts
from lightning_scalegnn.comm.group import Finish, Group, sum_dtype
from lightning_scalegnn.comm.ledger import CollectiveError
