"""Public projects' own models give plain Lightning's numbers, with their activations split and no gather.

`make test-projects` runs this, in an environment that has the projects.
"""

import sys
import warnings
from collections import Counter
from functools import cache
from importlib import import_module

import cloudpickle
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import public_projects
from lightning_scalegnn import ScaleGNNStrategy
from lightning_scalegnn.tensor import ShardedTensor
from support import ranks, simulated_ranks

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The ranks cannot import this file.

STAGES = ["fit", "validate", "predict"]
STEPS = 2  # of each stage. The first is watched by hooks, and the second runs as a user's would.
TOLERANCE = 2e-3  # of the largest value. The sums are in another order, and Adam enlarges the difference.


class Record:
    """What a stage computes, and how many of the values that its layers return are sharded, and on this rank."""

    def __init__(self, module):
        self.module = module
        self.losses = []
        self.gradients = {}
        self.values = Counter()
        layers = [layer for layer in module.modules() if not isinstance(layer, torch.jit.ScriptModule)]
        self.hooks = [layer.register_forward_hook(self.count) for layer in layers]

    def count(self, layer, inputs, outputs):
        for tensor in tree_leaves(outputs):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                self.values["all"] += tensor.numel()
            if isinstance(tensor, ShardedTensor) and tensor.is_floating_point() and tensor.numel():
                self.values["sharded"] += tensor.numel()
                self.values["own"] += tensor.numel() // tensor.rows.length * tensor.rows.size

    def end_batch(self, *_):
        for hook in self.hooks:
            hook.remove()

    def end_training_batch(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"].detach())
        self.end_batch()

    def keep_first_gradients(self, *_):
        named = self.module.named_parameters()
        self.gradients = self.gradients or {name: p.grad.clone() for name, p in named if p.grad is not None}

    def callback(self, package):
        return import_module(package).callbacks.LambdaCallback(
            on_train_batch_end=self.end_training_batch,
            on_before_optimizer_step=self.keep_first_gradients,
            on_validation_batch_end=self.end_batch,
            on_predict_batch_end=self.end_batch,
        )


def run_stages(*args, **kwargs):
    try:
        return _run_stages(*args, **kwargs)
    finally:
        torch.set_default_dtype(torch.float32)  # NequIP changes it, and the ranks go on to other projects.


def _run_stages(name, strategy, replicas=1, is_simulated=False, stages=STAGES, weights=None):
    """By stage, its results and its `Record.values`, and the weights. `strategy` is `"plain"` or `"scalegnn"`."""
    warnings.simplefilter("ignore")
    project = public_projects.driver(name)
    torch.manual_seed(0)
    module = project.module(project.SMALL)
    if weights is not None:
        module.load_state_dict(weights)
    out = {}
    for stage in stages:
        record = Record(module)
        options = {"callbacks": [record.callback(project.PACKAGE)]}
        if strategy == "scalegnn":
            options["strategy"] = ScaleGNNStrategy(strict=True, data_parallel=replicas, **project.OPTIONS)
        elif replicas > 1:
            options["strategy"] = "ddp_find_unused_parameters_true"
        if is_simulated:
            options["accelerator"] = simulated_accelerator(project.PACKAGE)
        loader = project.loader(project.SMALL, STEPS * (replicas if stage == "fit" else 1), stage)
        if stage == "fit":
            public_projects.trainer(project, limit_val_batches=0, **options).fit(module, loader)
            results = {"losses": record.losses, "gradients": record.gradients}
        elif stage == "validate":
            [metrics] = public_projects.trainer(project, **options).validate(module, loader, verbose=False)
            results = {key: torch.tensor(value) for key, value in metrics.items()}
        else:
            batches = public_projects.trainer(project, **options).predict(module, loader)
            # SchNetPack's names come from a set, so their order differs between processes.
            results = {"predictions": [dict(sorted(b.items())) if isinstance(b, dict) else b for b in batches]}
        out[stage] = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), results), record.values
    return out | {"weights": module.cpu().state_dict()}


def simulated_accelerator(package):
    from support.simulated_device import SimulatedAccelerator

    base = import_module(package).accelerators.Accelerator
    members = {name: value for name, value in vars(SimulatedAccelerator).items() if not name.startswith("_")}
    return type("SimulatedAccelerator", (base,), members)()


@cache
def plain(name):
    return ranks.run(1, run_stages, name, "plain", seconds=900)[0]


def assert_same(got, expected):
    assert got.keys() == expected.keys() and expected
    for key, value in expected.items():
        mine, theirs = tree_leaves(got[key]), tree_leaves(value)
        assert len(mine) == len(theirs) > 0, key
        # A gradient that is zero but for rounding is measured by the others.
        least = max(float(each.abs().max()) for each in theirs) / 100 if key == "gradients" else 0
        for ours, reference in zip(mine, theirs, strict=True):
            scale = max(float(reference.double().abs().max()), least) if reference.numel() else 0
            assert_close(ours, reference, rtol=0, atol=TOLERANCE * scale, msg=lambda text, key=key: f"{key}: {text}")


def assert_split(values, among):
    assert values["sharded"] > 0.8 * values["all"], values
    assert values["own"] < 1.3 * values["sharded"] / among, values


def assert_as_plain(expected, results):
    for got in results:
        for stage in STAGES:
            assert_same(got[stage][0], expected[stage][0])
            assert_split(got[stage][1], len(results))


@pytest.mark.parametrize("world_size", [1, 2, 4])
@pytest.mark.parametrize("name", public_projects.NAMES)
def test_ranks_equal_plain_lightning(name, world_size):
    assert_as_plain(plain(name), ranks.run(world_size, run_stages, name, "scalegnn", seconds=900))


@pytest.mark.parametrize("name", public_projects.NAMES)
def test_replicas_train_as_ddp_does_and_evaluate_as_one_device(name):
    trained = ranks.run(2, run_stages, name, "plain", 2, stages=["fit"], seconds=900)
    [evaluated] = ranks.run(1, run_stages, name, "plain", stages=STAGES[1:], weights=trained[0]["weights"], seconds=900)
    for rank, got in enumerate(ranks.run(4, run_stages, name, "scalegnn", 2, seconds=900)):
        assert_same(got["fit"][0], trained[rank // 2]["fit"][0])
        assert_split(got["fit"][1], 2)
        for stage in STAGES[1:]:
            assert_same(got[stage][0], evaluated[stage][0])
            assert_split(got[stage][1], 4)


@pytest.mark.parametrize("name", public_projects.NAMES)
def test_simulated_device_equals_plain_lightning(name):
    # PyTorch Frame numbers equally frequent tags in the order of a set, so the reference needs these ranks' hash seed.
    [expected] = simulated_ranks.run(1, run_stages, name, "plain")
    assert_as_plain(expected, simulated_ranks.run(2, run_stages, name, "scalegnn", 1, True, triton=False))
