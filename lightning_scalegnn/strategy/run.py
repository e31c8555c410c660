"""What surrounds each step of one `fit`, `validate`, `test` or `predict`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_scalegnn import planner
from lightning_scalegnn.comm.context import RunContext
from lightning_scalegnn.comm.group import OUT_OF_STEP_ADVICE, CollectiveError
from lightning_scalegnn.datamodule import ScaleGNNDataModule
from lightning_scalegnn.embedding import optimizer
from lightning_scalegnn.graph.typed import stores
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.loader import Loader, SampleLoader
from lightning_scalegnn.strategy import agreement, checkpoint, metrics, patches, weights
from lightning_scalegnn.strategy.decisions import Decisions
from lightning_scalegnn.strategy.generators import Generators
from lightning_scalegnn.strategy.grids import GridPool
from lightning_scalegnn.strategy.sharing import share_on_host
from lightning_scalegnn.utils.patching import replaced
from lightning_scalegnn.utils.randomness import RandomStream
from scalegnn_kernels import mix

_VALUE_BYTES = {"64-true": 8} | dict.fromkeys(("bf16-mixed", "16-mixed", "bf16-true", "16-true"), 2)


class Run:
    """Sets the process up for sharded batches; `close` undoes what was done to the module and the Trainer.

    Args:
        resumed: This package's entry in the checkpoint that the run resumes from.
    """

    def __init__(
        self, trainer: Any, lightning: Any, pool: GridPool, strict: bool, resumed: dict[str, Any] | None
    ) -> None:
        self._trainer, self._pool, self._undo = trainer, pool, ExitStack()
        self.world, self._decisions = pool.world, Decisions(trainer, pool)
        module, everyone = trainer.lightning_module, pool.world.everyone
        self.generators = Generators(pool.world.device)
        if resumed is not None:
            self.generators.restore(resumed["generators"])
        self.generators.align(everyone)  # The state holds the initial seed too.
        self.seed = torch.initial_seed() if resumed is None else resumed["seed"]
        with weights.broadcasting([*module.parameters(), *module.buffers()], everyone):
            if isinstance(trainer.datamodule, ScaleGNNDataModule):
                trainer.datamodule._load(is_compared=everyone.size > 1)

        self.context = RunContext(strict, trainer.strategy._layer_sync is not None, random=RandomStream(self.seed))
        self._undo.enter_context(trainer.strategy._speed.applied(trainer, pool.world, self.context))
        pool.world.start_run(self.context)
        patches.patch_autograd()
        patches.patch_torchmetrics()
        size = _VALUE_BYTES.get(trainer.precision, 4)
        wire = self.context.wire_dtype.itemsize if self.context.wire_dtype else size
        pool.plan_for(replace(planner.Model.of(module), value_bytes=size, wire_bytes=wire))
        self._undo.callback(pool.end_run)
        self._undo.callback(setattr, self.context, "strict", False)  # A script may read what a run left sharded.
        if pool.offloader is not None:
            pool.offloader.shows_progress = everyone.rank == 0 and trainer.progress_bar_callback is not None
        self._undo.enter_context(adapted(module))
        self._undo.enter_context(metrics.synced_over(trainer.strategy._replicas))
        self._undo.enter_context(metrics.sync_dist_not_advised())
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            # Lightning does this under Gloo too. Caches must outlive evaluation, which inference tensors cannot.
            self._undo.enter_context(replaced(loop, "inference_mode", False))
        self._undo.enter_context(self._decisions.shared())
        self._undo.enter_context(checkpoint.finished_epochs_left_behind(trainer.fit_loop, lightning))
        if pool.replicas > 1:
            self._undo.enter_context(weights.lazy_layers_broadcast(module, everyone))
            self._undo.enter_context(metrics.stages_remembered(module, lambda: trainer.training))
            combine = lightning.callbacks.LambdaCallback(on_train_epoch_end=self._combine_logs)
            trainer.callbacks.insert(0, combine)
            self._undo.callback(trainer.callbacks.remove, combine)

    def close(self) -> None:
        self._undo.close()

    def clip_tables(self) -> None:
        plugin, by_norm = self._trainer.precision_plugin, partial(optimizer.clip_by_norm, self.world.everyone)
        self._undo.enter_context(replaced(plugin, "clip_grad_by_norm", by_norm))
        self._undo.enter_context(replaced(plugin, "clip_grad_by_value", optimizer.clip_by_value))

    def admit(self, loader: Loader, training: bool, is_inherited: bool) -> None:
        """Refuse samples that differ or cannot fit. Ranks that did not inherit the graph then share it."""
        agreement.require_same_samples(self.world.everyone, loader)
        if not isinstance(loader, SampleLoader):
            return
        option = "batch_size" if training else None if self._trainer.predicting else "eval_batch_size"
        self._pool.require_fit(loader.workload(training), option)
        if not is_inherited and self.world.hosts.ranks_per_host > 1:
            for part in stores(loader.graph).values():
                share_on_host(part, self.world.everyone, self.world.hosts.neighbours)

    def split_generators(self, *moment: Any) -> None:
        """Replica 0 keeps the stream that one device would have. The others get their own, from no stored state."""
        if replica := self._pool.across_replicas(training=True).rank:
            progress = self._trainer.current_epoch, self._trainer.fit_loop.batch_idx
            self.generators.seed(mix(self.seed, replica, *progress, *moment))

    def start_evaluation(self) -> None:
        """All ranks become one replica, with rank 0's running statistics."""
        if self._pool.replicas > 1:
            weights.broadcast(self._trainer.lightning_module.buffers(), self._pool.world.everyone)
        self.generators.align(self._pool.world.everyone)

    @contextmanager
    def step(self, training: bool) -> Iterator[None]:
        trainer, world, replica = self._trainer, self._pool.world, self._pool.replica(training)
        if training:
            replicas = self._pool.across_replicas(training)
            self.context.random.start_batch(
                (trainer.current_epoch, trainer.fit_loop.batch_idx * replicas.size + replicas.rank)
            )
            self.split_generators()
        else:
            self.context.random.start_batch(None)
        self.generators.align(replica)
        world.ledger.digest = 0
        with _eager():
            yield
        if not replica.agree(world.ledger.digest):
            raise CollectiveError(f"The ranks ran different collectives in this step. {OUT_OF_STEP_ADVICE}")
        if not training:
            self._decisions.after_evaluation_step()

    def _combine_logs(self, trainer: Any, _: Any) -> None:
        metrics.combine_epoch_logs(trainer._results, self._pool.across_replicas(training=True))


def _eager() -> Any:
    """A part of the module under `torch.compile` runs as written: a traced graph would miss the collectives."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else ExitStack()
