"""Whatever reads a table through an optimizer, or through a reference kept from before the run, sees all of it."""

import weakref
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.session.batches import made_whole
from support import graphs, ranks
from support.graphs import FEATURES
from support.trainers import trainer_on
from support.training import NODES, Embedded, assert_same


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


def held(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


class Lamb(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for p in held(self):
            state = self.state[p]
            if not state:
                state.update(mean=torch.zeros_like(p), square=torch.zeros_like(p.data))
            state["mean"].lerp_(p.grad, 0.1)
            state["square"].mul_(0.99).addcmul_(p.grad, p.grad, value=0.01)
            update = state["mean"] / (state["square"].sqrt() + 1e-3)
            p.add_(update, alpha=-0.05 * float(p.norm() / update.norm()))


class Lars(optim.SGD):
    def step(self, closure):
        closure()
        for p in held(self):
            p.grad.mul_(p.data.norm() / p.grad.norm())
        super().step()


class Normalising(optim.Adam):
    """It leaves `step` alone."""

    def _init_group(self, group, *lists):
        for p in group["params"]:
            p.grad.div_(p.grad.abs().max())
        return super()._init_group(group, *lists)


class Lookahead(optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}
        self.slow = [p.detach().clone() for p in held(inner)]

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure):
        self.inner.step(closure)
        for p, slow in zip(held(self), self.slow, strict=True):
            slow.add_((p.data - slow) / (1 + (p.data - slow).norm()))
            p.data.copy_(slow)


class Known(nn.Embedding):
    """Its values are the same whether or not it is built on `meta`."""

    def reset_parameters(self):
        if not self.weight.is_meta:
            self.weight.data.copy_(torch.randn(NODES, FEATURES, generator=torch.Generator().manual_seed(0)))


class Trained(Embedded):
    """`before_step(module, optimizer)` runs in `on_before_optimizer_step`, and may return a statistic."""

    def __init__(self, make, before_step=None, **options):
        super().__init__(table=Known, **options)
        self.make, self.before_step, self.seen = make, before_step, []
        self.kept = list(self.parameters())
        self.weak = weakref.ref(self.table.weight)
        self.table.weight.lr_scale = 3

    def configure_optimizers(self):
        return self.make(self)

    def on_before_optimizer_step(self, optimizer):
        self.is_sharded = isinstance(self.table.weight, TableWeight)
        if self.before_step and (value := self.before_step(self, optimizer)) is not None:
            self.seen.append(float(value))


def sgd(module):
    return optim.SGD(module.parameters(), 0.5, momentum=0.9)


def adam(module):
    return optim.Adam(module.parameters(), 0.05, eps=1e-3)


def fit(build, grid, strategy=None, ckpt_path=None, plugins=lambda: None, **options):
    torch.manual_seed(0)
    module = build()
    trainer = trainer_on(grid, strategy, **{"limit_val_batches": 0, "plugins": plugins()} | options)
    trainer.fit(module, ScaleGNNDataModule(graphs.directed(), 40), ckpt_path=ckpt_path)
    return module, trainer


def outcome(build, grid, strategy=None, **options):
    module, _ = fit(build, grid, strategy, **options)
    return module.is_sharded, {"losses": module.losses, "seen": module.seen} | made_whole(module.state_dict())


def assert_as_plain(build, is_sharded=True, device=None, strategy=None, **options):
    """On two ranks. The reference runs on those too, which need no other process then."""
    _, expected = ranks.run(2, outcome, build, None, **options)[0]
    for was_sharded, got in ranks.run(2, outcome, partial(build, device=device), (2, 1, 1), strategy, **options):
        assert was_sharded == is_sharded
        assert_same([got], expected)


def clip_each(_, optimizer):
    return sum(nn.utils.clip_grad_norm_(p, 0.01) for p in held(optimizer))


def statistics(module, optimizer):
    weight = next(p for p in held(optimizer) if p.shape == (NODES, FEATURES))
    total = weight.grad.std() + weight.norm() + weight.numel()
    if state := optimizer.state.get(weight):
        total = total + state["exp_avg"].norm() * 100
        state["exp_avg"].div_(state["exp_avg"].abs().max())
        state["exp_avg_sq"] = torch.arange(NODES * FEATURES).view(NODES, FEATURES) / 1e4
    return total.detach()


def with_step_hooks(module):
    def normalise(optimizer, *_):
        for p in held(optimizer):
            p.data.div_(p.data.norm() / 5)

    optimizer = sgd(module)
    optimizer.register_step_pre_hook(normalise)
    optimizer.register_step_post_hook(normalise)
    return optimizer


def by_size_and_attribute(module):
    groups = [{"params": [p], "lr": len(p) / 100 * getattr(p, "lr_scale", 1)} for p in module.parameters()]
    return optim.Adagrad(groups, initial_accumulator_value=0.1)


def made_early(**options):
    module = Trained(lambda self: self.early, clip_each, **options)
    module.early = sgd(module)
    return module


def skip_sparse(_, optimizer):
    return sum(nn.utils.clip_grad_norm_(p, 0.01) for p in held(optimizer) if not p.grad.data.is_sparse)


def densified(module, optimizer):
    momentum = optimizer.state[module.table.weight].get("momentum_buffer", torch.zeros(1))
    return module.table.weight.grad.coalesce().to_dense().norm() + momentum.norm()


def sparse_adam(module):
    return optim.SparseAdam([module.table.weight], 0.05, eps=1e-3)


def reassigned(module, optimizer):
    [weight] = held(optimizer)
    weight.grad = weight.grad.coalesce()
    if module.global_step == 1:
        weight.grad = torch.sparse_coo_tensor(
            [[3, 4, 60]], torch.ones(3, FEATURES), weight.shape, check_invariants=True
        )


READERS = {
    "clipped one by one": partial(Trained, sgd, clip_each),
    "statistics of the state": partial(Trained, adam, statistics),
    "step hooks": partial(Trained, with_step_hooks),
    "size and attribute": partial(Trained, by_size_and_attribute),
    "a list from before the run": partial(Trained, sgd, lambda self, _: nn.utils.clip_grad_norm_(self.kept, 0.01)),
    "a weak reference": partial(Trained, sgd, lambda self, _: self.weak().grad.norm()),
    "an optimizer from before the run": made_early,
    "a branch on sparseness": partial(Trained, sgd, skip_sparse, sparse=True),
    "a sparse gradient assigned": partial(Trained, sparse_adam, reassigned, sparse=True),
    "sparse gradient and momentum": partial(Trained, sgd, densified, sparse=True),
}


@pytest.mark.parametrize("device", [None, *long("meta")])
@pytest.mark.parametrize("name", READERS)
def test_an_elementwise_optimizer_shows_the_whole_table(name, device):
    assert_as_plain(READERS[name], device=device)


OTHERS = {
    "lamb": lambda module: Lamb(module.parameters()),
    "lars": lambda module: Lars(module.parameters(), 0.05, momentum=0.9),
    "subclass": lambda module: Normalising(module.parameters(), 0.05, eps=1e-2),
    "wrapper": lambda module: Lookahead(adam(module)),
    "adafactor": lambda module: optim.Adafactor(module.parameters(), 0.05),
    # Muon rounds to bfloat16, and each further iteration would triple that noise.
    "muon": lambda module: optim.Muon([module.table.weight], 0.005, ns_steps=1),
    "lbfgs": lambda module: optim.LBFGS(module.parameters(), 0.1, max_iter=2),
}


@pytest.mark.parametrize("name", ["lamb", "subclass", "wrapper", *long("lars", "adafactor", "muon", "lbfgs")])
def test_any_other_optimizer_keeps_its_table_whole(name):
    assert_as_plain(partial(Trained, OTHERS[name]), is_sharded=False)


@pytest.mark.parametrize("name", ["lamb", "wrapper", *long("lars", "subclass", "adafactor", "muon", "lbfgs")])
def test_any_other_optimizer_steps_a_meta_table_as_a_sharded_tensor(name):
    assert_as_plain(partial(Trained, OTHERS[name]), device="meta", strategy={"strict": name in ("lamb", "lars")})


@pytest.mark.long
@pytest.mark.parametrize("name", [*READERS, *OTHERS])
def test_replicas_and_slow_memory_change_nothing(name):
    build = READERS.get(name) or partial(Trained, OTHERS[name])
    _, expected = ranks.run(2, outcome, build, (1, 1, 1), {"shard_tables": False, "strict": False})[0]
    for strategy in ({}, {"memory_budget": 4000}):
        outcomes = ranks.run(2, outcome, partial(build, device="meta"), (1, 1, 1), strategy | {"strict": False})
        assert_same([outcomes[0][1]], expected)


def test_a_gradient_scaler_unscales_a_table():
    def scaled():
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))

    class InFullPrecision(Trained):
        def training_step(self, batch, index):
            with torch.autocast("cpu", enabled=False):
                return super().training_step(batch, index)

    assert_as_plain(partial(InFullPrecision, sgd, clip_each), plugins=scaled)


def test_zeroing_a_sparse_gradient_leaves_no_rows_listed():
    class Zeroing(Trained):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            (optimizer if epoch else self).zero_grad(set_to_none=False)

    assert_as_plain(partial(Zeroing, sparse_adam, sparse=True))


def test_the_entries_of_a_sparse_gradient_are_refused_by_line():
    def attempt():
        with pytest.raises(RuntimeError, match=r"At \S+:\d+, `_values` asks .* `shard_tables=False`"):
            fit(lambda: Trained(sgd, lambda self, _: self.table.weight.grad._values().norm(), sparse=True), (2, 1, 1))

    ranks.run(2, attempt)


def test_a_view_from_before_the_run_keeps_its_table_whole():
    def build(**options):
        module = Trained(sgd, lambda self, _: self.users.norm(), **options)
        module.users = module.table.weight.detach()[:10]
        return module

    assert_as_plain(build, is_sharded=False)


@pytest.mark.parametrize("is_late", [False, True], ids=["in a state dict", "from configure_optimizers"])
def test_a_view_keeps_its_table_whole_wherever_it_is_held(is_late):
    def make(module):
        module.state = module.state_dict() if is_late else module.state
        return sgd(module)

    def build(**options):
        module = Trained(make, lambda self, _: self.state["table.weight"].norm(), **options)
        module.state = None if is_late else module.state_dict()
        return module

    assert_as_plain(build, is_sharded=False)


@pytest.mark.parametrize(
    ("device", "grid"),
    [(None, (2, 1, 1)), ("meta", (2, 1, 1)), pytest.param("meta", (1, 1, 1), marks=pytest.mark.long)],
)
def test_hooks_and_an_optimizer_last_into_the_next_fit(device, grid):
    def twice(grid, device):
        module = fit(partial(hooked, device), grid, max_epochs=1)[0]
        fit(lambda: module, grid, max_epochs=1)
        assert module.kept[-1] is module.table.weight and module.table.weight.lr_scale == 3
        assert module.is_sharded == (grid is not None)
        return made_whole(module.state_dict())

    def hooked(device):
        module = made_early(device=device)
        module.table.weight.register_hook(lambda grad: grad * (torch.arange(NODES) % 2)[:, None])
        return module

    assert_same(ranks.run(grid[0], twice, grid, device), ranks.run(2, twice, None, None)[0])


@pytest.mark.parametrize("device", ["meta", None])
@pytest.mark.parametrize("name", ["lamb", *long("adafactor")])
def test_any_optimizer_resumes_from_a_sharded_checkpoint(name, device, tmp_path):
    build, path = partial(Trained, OTHERS[name]), tmp_path / "half.ckpt"
    strategy = {"sharded_checkpoints": True, "strict": False}

    def resumed():
        fit(partial(build, device="meta"), (2, 1, 1), strategy, max_epochs=1)[1].save_checkpoint(path)
        return made_whole(fit(partial(build, device=device), (2, 1, 1), strategy, path)[0].state_dict())

    assert_same(ranks.run(2, resumed), ranks.run(2, lambda: fit(build, None)[0].state_dict())[0])
    assert path.is_dir()


def test_a_callback_gets_its_copy_of_a_table_back_from_a_sharded_checkpoint(tmp_path):
    class Averaging(L.Callback):
        def on_train_start(self, trainer, module):
            vars(self).setdefault("first", module.table.weight.data.clone())

        def state_dict(self):
            return {"first": self.first}

        def load_state_dict(self, state):
            self.first = state["first"]

    def restored():
        build, strategy = partial(Trained, sgd), {"sharded_checkpoints": True}
        fit(build, (2, 1, 1), strategy, max_epochs=1, callbacks=[Averaging()])[1].save_checkpoint(tmp_path / "a.ckpt")
        fit(build, (2, 1, 1), {"shard_tables": False}, tmp_path / "a.ckpt", callbacks=[callback := Averaging()])
        return callback.first

    assert_close(ranks.run(2, restored)[1], Known(NODES, FEATURES).weight.data)
