"""What one `fit`, `validate`, `test` or `predict` has settled. A tensor reaches it through its grid, as `grid.run`."""

import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_scalegnn.utils.callsite import Callsite
from lightning_scalegnn.utils.profiling import Phases
from lightning_scalegnn.utils.randomness import RandomStream


class Tier(IntEnum):
    """How a layer runs, from the least memory to the most."""

    FUSED = 1  # as a sparse product or attention, with nothing of size edges x features
    GENERAL = 2  # its own code, on sharded tensors
    GATHER = 3  # some of it on whole tensors


@dataclass
class ShownPlans:
    """What `SCALEGNN_PLAN=1` has printed."""

    plans: set[object] = field(default_factory=set)
    bytes_sent: Counter[str] = field(default_factory=Counter)  # by axis, when the last plan ran or the step began


def _plans_if_asked() -> ShownPlans | None:
    return ShownPlans() if os.environ.get("SCALEGNN_PLAN") == "1" else None


@dataclass
class RunContext:
    strict: bool = False  # whether an operation that would gather raises
    sync_batchnorm: bool = False  # whether batch statistics span the replicas
    wire_dtype: torch.dtype | None = None  # what activations travel as; `None`: as they are
    overlap: bool = False
    random: RandomStream = field(default_factory=RandomStream)
    phases: Phases = field(default_factory=Phases)
    shown_plans: ShownPlans | None = field(default_factory=_plans_if_asked)

    gathers: dict[tuple[Callsite, str], list[int]] = field(default_factory=dict)  # by line and operation: the shape
    watched_lines: dict[Hashable, Any] = field(default_factory=dict)  # what each has indexed a sample's rows with
    tiers_taken: set[Tier] = field(default_factory=set)  # since the current layer was called
    layer_tiers: WeakKeyDictionary[nn.Module, Tier] = field(default_factory=WeakKeyDictionary)  # each one's costliest
    # Once a step has asked for a batch's gradient, as for forces: a rank's share of the most edges gathered for since.
    differentiated_edges: int | None = None
    layers_called: list[nn.Module] = field(default_factory=list)  # in this step
    adopted: list[Any] | None = None  # the step's blanks that have become sharded tensors; `None` while none may
    deferred_parameters: frozenset[int] = frozenset()  # by id: their sums wait for the end of backward
    last_averaged: dict[int, Tensor] = field(default_factory=dict)  # by id: those that the last backward reached
