"""Picks a grid, or says what would fit where none does."""

import math
from dataclasses import replace

from lightning_scalegnn.comm import GridShape
from lightning_scalegnn.comm.grid import factorisations
from lightning_scalegnn.planner.cost import Estimate, estimate, least_budget
from lightning_scalegnn.planner.inputs import Cluster, Model, Workload
from lightning_scalegnn.utils.units import format_budget, format_bytes, format_seconds

# Predicted times this close cannot be told apart, so the grid that needs the least memory wins.
_TIE = 1.05
# A run is refused only if it would not fit even where its memory was overestimated by this much.
_DOUBT = 1.25
_MOST_RANKS = 1 << 16

_PRODUCT_ROLES = ("x splits the targets", "y splits the sources", "z splits the features")
_ATTENTION_ROLES = (
    "x splits the targets and gathers keys and values",
    "y splits the sources and merges partial softmaxes",
    "z splits the heads",
)


def estimates(replicas: int, workload: Workload, model: Model, cluster: Cluster) -> list[Estimate]:
    """Of every grid, the fastest first."""
    shapes = (GridShape(*axes, replicas) for axes in reversed(factorisations(cluster.ranks // replicas)))
    return sorted((estimate(shape, workload, model, cluster) for shape in shapes), key=lambda e: e.seconds)


def choose(replicas: int, workload: Workload, model: Model, cluster: Cluster) -> Estimate:
    """The fastest grid that fits, or else the one that comes closest."""
    candidates = estimates(replicas, workload, model, cluster)
    if fitting := [candidate for candidate in candidates if candidate.memory <= cluster.memory]:
        candidates = [candidate for candidate in fitting if candidate.seconds <= _TIE * fitting[0].seconds]
    return min(candidates, key=lambda candidate: candidate.memory)


def most_replicas(workload: Workload, model: Model, cluster: Cluster) -> int:
    """Whose batches still fit. Neighbourhoods are fastest with these: replicas send little, and one rank trims."""
    counts = (count for count in range(cluster.ranks, 1, -1) if cluster.ranks % count == 0)
    return next((count for count in counts if choose(count, workload, model, cluster).most_memory <= cluster.memory), 1)


def budget_to_fit(shape: GridShape, workload: Workload, model: Model, cluster: Cluster) -> float | None:
    """For the evaluation of a whole graph that does not fit as it is, if a budget would do."""
    step = estimate(shape, workload, model, cluster)
    fits = step.most_memory <= cluster.memory
    if workload.training or workload.is_cut_each_step or fits or cluster.budget < math.inf:
        return None
    budget = (cluster.memory - step.beside_budget) / 2  # The graph and the optimizer's state need room too.
    return budget if budget >= _DOUBT * least_budget(workload, model) else None


def explain(chosen: Estimate, workload: Workload, model: Model, cluster: Cluster) -> str:
    """Why `choose` took this grid, or nothing where there was no other."""
    rivals = [other for other in estimates(chosen.shape.data, workload, model, cluster) if other.shape != chosen.shape]
    if not rivals:
        return ""
    if chosen.memory > cluster.memory:
        reason = "no grid fits, and it needs the least memory"
    elif rivals[0].seconds >= chosen.seconds:
        reason = "it is the fastest"
    elif rivals[0].memory > cluster.memory:
        reason = "the faster grids do not fit"
    else:
        reason = "it is about as fast as the fastest, in less memory"
    roles = _ATTENTION_ROLES if any(layer.attention for layer in model.layers) else _PRODUCT_ROLES
    form = "; ".join(role for role, size in zip(roles, chosen.shape.axes, strict=True) if size > 1)
    return (
        f'`grid="auto"` takes {chosen.shape.axes} ({form}), as {reason}. Predicted: {_figures(chosen)}; '
        f"for {rivals[0].shape.axes}, {_figures(rivals[0])}."
    )


def _figures(step: Estimate) -> str:
    computing, communicating = format_seconds(step.computing), format_seconds(step.communicating)
    return f"{computing} computing, {communicating} communicating and {format_bytes(step.memory)} a rank"


def require_fit(shape: GridShape, workload: Workload, model: Model, cluster: Cluster, option: str | None) -> None:
    """Raise if a step cannot fit. `option` is the DataModule's that makes its batches smaller, if there is one."""
    needed = estimate(shape, workload, model, cluster).memory
    if needed > _DOUBT * cluster.memory and budget_to_fit(shape, workload, model, cluster) is None:
        raise MemoryError(
            f"{'Training' if workload.training else 'Evaluating'} on {workload.batch_totals[0]:,} nodes at once needs "
            f"about {format_bytes(needed)} on each rank of the grid {shape}, but a rank has "
            f"{format_bytes(cluster.memory)}. "
            f"{what_would_fit(shape, workload, model, cluster, option)} If the estimate is wrong for your module, set "
            "SCALEGNN_MEMORY=inf."
        )


def require_budget(workload: Workload, model: Model, cluster: Cluster) -> None:
    if cluster.budget < (least := least_budget(workload, model)):
        raise ValueError(
            f"`memory_budget` is {cluster.budget:,.0f} bytes, which is too little to work on one row of this module. "
            f"The least that works is `memory_budget={least}`, and the more that you allow, the faster it runs."
        )


def what_would_fit(shape: GridShape, workload: Workload, model: Model, cluster: Cluster, option: str | None) -> str:
    def best(replicas: int = shape.data, ranks: int = cluster.ranks) -> Estimate | None:
        found = choose(replicas, workload, model, replace(cluster, ranks=ranks))
        return found if found.memory <= cluster.memory else None

    remedies = []
    budget = (cluster.memory - estimate(shape, workload, model, cluster).beside_budget) / _DOUBT
    if budget >= _DOUBT * least_budget(workload, model):
        remedies.append(f'`memory_budget="{format_budget(budget)}"`')
    if other := best() or best(replicas=1):
        remedies.append(f"`grid={other.shape.axes}`" + " without replicas" * (other.shape.data != shape.data))
    for size, smaller in workload.smaller() if option else ():
        if estimate(shape, smaller, model, cluster).memory <= cluster.memory:
            remedies.append(f"`{option}={size}`")
            break
    ranks = 2 * cluster.ranks
    while not other and ranks <= _MOST_RANKS:
        if other := best(ranks=ranks):
            remedies.append(f"{ranks:,} ranks with as much memory each")
        ranks *= 2
    return f"What would fit: {'; or '.join(remedies)}." if remedies else "Only a smaller model would fit."
