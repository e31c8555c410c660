"""Every patch that this package makes to another one for the whole process, where that one offers no hook.

None is ever undone, since sharded tensors and metrics outlive a run. All behave as before on ordinary tensors and
under other strategies.
"""

from collections.abc import Callable

import lightning.fabric.plugins.environments as fabric
import lightning_fabric.plugins.environments as standalone
import torch
import torchmetrics.metric
from torch.autograd.function import _SingleLevelFunction

from lightning_scalegnn.comm.mpi import library
from lightning_scalegnn.strategy import metrics
from lightning_scalegnn.tensor.rules import autograd


def patch_autograd() -> None:
    """From the first run on. These two skip `__torch_function__`, and would silently drop a shard's gradient."""
    _SingleLevelFunction.apply = classmethod(autograd.apply_function)  # type: ignore[attr-defined]
    torch.autograd.backward = autograd.run_backward


def patch_torchmetrics() -> None:
    """From the first run on. Its own gather would count each row once for every rank of a replica."""
    torchmetrics.metric.gather_all_tensors = metrics.gather_by_stage  # type: ignore[assignment]


def patch_cluster_detection() -> None:
    """From the import on, since a Trainer looks for a cluster before it makes its strategy."""
    # Looking for MPI starts it, which opens ports, and fails where mpi4py has no library.
    for mpi in (fabric.MPIEnvironment, standalone.MPIEnvironment):

        def detect(lightnings: Callable[[], bool] = mpi.detect) -> bool:
            try:
                return library.may_be_launched() and lightnings()
            except RuntimeError:
                return False

        mpi.detect = staticmethod(detect)  # type: ignore[method-assign]

    # Inside an allocation, Lightning would take the ranks of `mpiexec` for tasks of `srun`, and refuse `--ntasks`.
    if library.under_mpiexec():
        for slurm in (fabric.SLURMEnvironment, standalone.SLURMEnvironment):
            slurm.detect = staticmethod(lambda: False)  # type: ignore[method-assign]
