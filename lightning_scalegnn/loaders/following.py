"""Makes evaluation follow training, under any strategy. The record travels with the module and its checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import nn
from torch_geometric.nn import MessagePassing

from lightning_scalegnn.layers import catalogue, sums
from lightning_scalegnn.layers.adapt import layers_of
from lightning_scalegnn.layers.watch import Watch
from lightning_scalegnn.layers.watching.findings import Cause
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.sampling import Sampler
from lightning_scalegnn.sampling.evaluation import Evaluation
from lightning_scalegnn.sampling.training import Training, training_by
from lightning_scalegnn.utils.callsite import callsite

KEY, VERSION = "scalegnn_training", 2
_ATTRIBUTE = "_scalegnn_training"  # of a module
_STEPS = {"val": "validation_step", "test": "test_step", "pred": "predict_step"}

Trainer = Any  # of either Lightning package


def entry_of(module: object) -> dict[str, Any]:
    """For a checkpoint. It is in plain values, so that a pickled module does not need this package."""
    return getattr(module, _ATTRIBUTE, {})


def restore(module: object, checkpoint: Mapping[str, Any]) -> None:
    """The entry is at the top level, or in a DataModule's state. Weights without one were never seen in training."""
    states = (state for state in (checkpoint, *checkpoint.values()) if isinstance(state, Mapping) and KEY in state)
    entry = next(states, {}).get(KEY)
    if entry is None:
        vars(module).pop(_ATTRIBUTE, None)
        return
    if entry["version"] > VERSION:
        raise ValueError(
            f"The checkpoint describes its training in format {entry['version']}, but this lightning-scalegnn reads up "
            f"to {VERSION}. Upgrade the package."
        )
    setattr(module, _ATTRIBUTE, {KEY: entry})


def recorded(trainer: Trainer) -> Training | None:
    """How the Trainer's module was trained. A new `fit` is about to replace that."""
    entry = entry_of(trainer.lightning_module).get(KEY)
    if entry is None or (trainer.sanity_checking and not _is_continued(trainer)):
        return None
    return Training(**{name: value for name, value in entry.items() if name != "version"})


def expected(sampler: Sampler, module: nn.Module | None) -> Training:
    """What the layers alone tell of training with this sampler."""
    training = training_by(sampler)
    if module is None:
        return training
    culprit = None if training.rescale else sums.first_that_sums(module)
    return replace(training, culprit=culprit, depth=_depth(training, list(layers_of(module).values())))


def is_running(trainer: Trainer | None) -> bool:
    return trainer is not None and trainer.state.status == "running"


def replicas_of(trainer: Trainer) -> int:
    return getattr(trainer.strategy, "data_parallel", trainer.strategy.world_size)


def start_training(trainer: Trainer, sampler: Sampler) -> None:
    """Record how it samples, and watch the next step unless one was seen."""
    earlier = recorded(trainer)
    training = expected(sampler.among(replicas_of(trainer)), trainer.lightning_module)
    vars(trainer.strategy).pop("training_step", None)
    if earlier is not None and earlier.is_seen and earlier.rescale == training.rescale and _is_continued(trainer):
        training = replace(training, culprit=earlier.culprit, grows_with_batch=earlier.grows_with_batch)
        training = replace(training, depth=earlier.depth, is_seen=True)
    elif training.is_sampled:
        _NextStep(trainer, "training_step", partial(_watch_training, trainer, training))
    _record(trainer, training)


def admitted(loader: object, trainer: Trainer, is_training: bool) -> object:
    """A loader that the user passed to the Trainer follows the module too."""
    if isinstance(loader, Loader) and not loader.is_drop_in:
        return loader if loader.for_trainer is None else loader.for_trainer(trainer)
    if is_training and "training_step" not in vars(trainer.strategy) and not _is_continued(trainer):
        restore(trainer.lightning_module, {})  # Nothing is known of these batches.
    return loader


def refusal_outside_a_run(evaluation: Evaluation, cause: Cause) -> ValueError:
    """For a module that sums, and is called on the whole graph of a loader that could not see it."""
    return ValueError(
        f"At {callsite()}, the model gets the whole graph, from a loader that was made outside a Trainer's run. That "
        f"is unlike the samples that the DataModule trains on: "
        f"{_blaming(evaluation.training, cause).why_not_whole()}. {evaluation.remedies()}"
    )


def start_evaluation(trainer: Trainer, evaluation: Evaluation, is_whole: bool) -> Callable[[], None] | None:
    """If the whole graph was chosen, this gives what makes its next step a watched one.

    Each pass needs that, since a sum may begin at any time after the first step of training.
    """
    vars(trainer.strategy).pop(_STEPS[evaluation.split], None)
    can_tell = not evaluation.training.rescale or hasattr(trainer.strategy, "data_parallel")  # No other rescales.
    if not (is_whole and can_tell):
        return None
    return partial(_watch_next_step, trainer, evaluation)


def _watch_next_step(trainer: Trainer, evaluation: Evaluation) -> None:
    """Not in a sanity check, whose numbers are dropped, nor for a hook that reads the loader in training."""
    if (trainer.evaluating and not trainer.sanity_checking) or trainer.predicting:
        _NextStep(trainer, _STEPS[evaluation.split], partial(_watch_evaluation, trainer, evaluation))


class _NextStep:
    """Stands in for one of the strategy's steps, once. Later steps cost nothing.

    Args:
        around: Gets the strategy's own step, and that step's arguments.
    """

    def __init__(self, trainer: Trainer, name: str, around: Callable[..., object]) -> None:
        self._trainer, self._name, self._around = trainer, name, around
        self._module = trainer.lightning_module
        vars(trainer.strategy)[name] = self

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        strategy = self._trainer.strategy
        step = partial(getattr(type(strategy), self._name), strategy)
        del vars(strategy)[self._name]
        if self._trainer.lightning_module is not self._module:  # The run that it was made for had no step.
            return step(*args, **kwargs)
        return self._around(step, *args, **kwargs)


def _watch_training(trainer: Trainer, training: Training, step: Callable[..., object], /, *args: Any, **kw: Any) -> Any:
    strategy, module = trainer.strategy, trainer.lightning_module
    watch = Watch(module, training.rescale)
    out = watch.run(step, *args, **kw)
    is_skipped = getattr(strategy, "_skipped", False) or (out is None and module.automatic_optimization)
    # Replicas have other batches, and so may have taken other paths.
    reports = _of_all_ranks(strategy, (watch.cause, watch.depth.deepest, is_skipped))
    causes, depths, skipped = zip(*reports, strict=True)
    if all(skipped):
        _NextStep(trainer, "training_step", partial(_watch_training, trainer, training))
    else:
        cause = max(filter(None, causes), key=lambda cause: cause.grows_with_batch, default=None)
        _record(trainer, replace(_blaming(training, cause), depth=max(depths), is_seen=True))
    return out


def _watch_evaluation(
    trainer: Trainer, evaluation: Evaluation, step: Callable[..., object], /, *args: Any, **kwargs: Any
) -> Any:
    training = recorded(trainer) or evaluation.training
    watch = Watch(trainer.lightning_module, training.rescale, needs_weights=training.is_seen)
    out = watch.run(step, *args, **kwargs)
    seen = replace(_blaming(training, watch.cause), depth=training.depth if training.is_seen else watch.depth.deepest)
    if (reason := seen.why_not_whole()) is None:
        return out
    if training.is_seen:
        _record(trainer, seen)
        why = "The first training step of this module showed no sum"
    else:
        why = "No training step of this module was seen"
    raise ValueError(
        f"{why}, so it got the whole graph. That is unlike the samples that the DataModule trains on: {reason}. "
        f"{replace(evaluation, training=seen).remedies()}"
    )


def _blaming(training: Training, cause: Cause | None) -> Training:
    if cause is None:
        return replace(training, culprit=None, grows_with_batch=False)
    return replace(training, culprit=cause.text, grows_with_batch=cause.grows_with_batch)


def _of_all_ranks(strategy: Any, report: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Collective. One report stands for all if the ranks agree, as they nearly always do."""
    if strategy.world_size == 1:
        return [report]
    first = strategy.broadcast(report)
    if strategy.reduce_boolean_decision(report == first, all=True):
        return [first]
    return [strategy.broadcast(report, rank) for rank in range(strategy.world_size)]


def _record(trainer: Trainer, training: Training) -> None:
    """Lightning keeps the validation loader of its sanity check, which may have been chosen on less."""
    setattr(trainer.lightning_module, _ATTRIBUTE, {KEY: {"version": VERSION} | asdict(training)})
    loop = trainer.fit_loop.epoch_loop.val_loop
    loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
    followed = [loader.follows for loader in loaders if isinstance(loader, Loader) and loader.follows is not None]
    if any(_outline(each) != _outline(training) for each in followed):
        loop._combined_loader = None


def _outline(training: Training) -> tuple[Training, bool]:
    """All that the choice of validation's graphs depends on."""
    return replace(_blaming(training, None), depth=0, is_seen=False), training.why_not_whole() is None


def _is_continued(trainer: Trainer) -> bool:
    return trainer.ckpt_path is not None or trainer.fit_loop.epoch_loop.batch_progress.total.ready > 0


def _depth(training: Training, layers: list[MessagePassing]) -> int:
    """A typed model has a layer for each edge type."""
    return -(-sum(map(catalogue.hops, layers)) // max(len(training.fan_outs), 1))
