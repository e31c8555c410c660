"""Predicts a step's time, traffic and memory on each grid. The choice changes the speed, never the result."""

from lightning_scalegnn.planner.choice import (
    budget_to_fit,
    choose,
    estimates,
    explain,
    most_replicas,
    require_budget,
    require_fit,
)
from lightning_scalegnn.planner.cost import Estimate, estimate, most_room
from lightning_scalegnn.planner.inputs import Cluster, Layer, Model, Workload, read_rates
