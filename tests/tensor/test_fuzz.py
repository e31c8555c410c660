"""Random programs give plain torch's values and gradients, or one of the listed errors."""

import importlib.util
import os

import pytest

from support.fuzz.comparison import Lowered, Setting, fuzz, verdicts
from support.fuzz.programs import Program

# Each with the number of programs in `make test`, and in `make test-long`.
SETTINGS = {
    "one rank": (Setting(tables=True), 100, 4000),
    "one rank, a sample": (Setting(sampled=True), 0, 2500),
    "one rank, trimmed": (Setting(trimmed=True), 25, 1500),
    "one rank, typed": (Setting(typed=True, tables=True), 0, 2500),
    "one rank, a budget": (Setting(tables=True, budget=12_000), 25, 2000),
    "two ranks": (Setting((2, 1, 1), tables=True), 75, 2500),
    "two ranks, a sample, random": (Setting((1, 2, 1), sampled=True, random=True), 25, 1000),
    "two ranks, typed, random": (Setting((1, 1, 2), typed=True, random=True), 25, 1000),
    "two ranks, a budget": (Setting((2, 1, 1), tables=True, budget=12_000), 0, 500),
    "two replicas": (Setting(replicas=2, tables=True), 25, 1500),
    "four ranks": (Setting((2, 2, 1), tables=True), 25, 500),
    "two replicas of two ranks": (Setting((1, 1, 2), replicas=2, tables=True, typed=True), 0, 300),
    "the simulated device": (Setting(tables=True, simulated=True), 0, 200),
    "low thresholds, one rank": (Lowered(tables=True), 25, 1000),
    "low thresholds, one rank, a budget": (Lowered(tables=True, budget=12_000), 0, 300),
    "low thresholds, two ranks": (Lowered((2, 1, 1), tables=True), 25, 500),
    "low thresholds, two ranks, a sample, random": (Lowered((1, 1, 2), sampled=True, random=True), 0, 300),
    "low thresholds, two replicas of two ranks": (Lowered((1, 2, 1), replicas=2, tables=True, typed=True), 0, 100),
}
CASES = [pytest.param(setting, "quick", count, id=name) for name, (setting, count, _) in SETTINGS.items() if count]
CASES += [
    pytest.param(setting, os.environ.get("FUZZ_SEED", "long"), count, id=f"{name}, long", marks=pytest.mark.long)
    for name, (setting, _, count) in SETTINGS.items()
]


@pytest.mark.parametrize(("setting", "seed", "count"), CASES)
def test_random_programs_equal_torch(setting, seed, count):
    if setting.simulated and importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    counts, again, faults = fuzz(setting, seed, count)
    print(dict(counts), dict(again))
    assert not faults, "\n".join(faults)
    assert counts["same"] >= 0.8 * count
    assert again["same"] >= 0.6 * count  # Some lines are valid only for the sizes that they were drawn for.


@pytest.mark.parametrize("setting", [Setting((2, 1, 1)), Setting(budget=12_000)], ids=["two ranks", "a budget"])
def test_a_write_may_change_what_backward_would_read_again(setting):
    writes = ["v0[:3].relu_()", "v0[:5][1:].tanh_()", "v0[2].relu_()", "v0.diagonal().sigmoid_()"]
    writes.append("v0 += torch.autograd.grad(v0.tanh().sum(), v0, create_graph=True)[0]")
    programs = [Program((9, 9, 4), ["v0 = lin(a)", write]) for write in writes]
    assert verdicts(setting, programs) == [("same", None)] * len(writes)


@pytest.mark.parametrize(
    "setting", [Setting(), Setting((2, 1, 1)), Setting(budget=12_000)], ids=["one", "two", "a budget"]
)
def test_what_is_done_without_gradients_leaves_a_tensor_usable(setting):
    programs = [
        ["v0 = a[:, :2]", "with torch.no_grad(): v0.data = v0.flip(0)", "v1 = v0.view(-1)", "v1.mul_(2)"],
        ["v0 = lin(a)", "with torch.no_grad(): v1 = v0[:, 0]", "v2 = v1[3:]", "v2.data.mul_(2)"],
        ["with torch.no_grad(): a.t_()", "a += b[:, None]"],
        ["with torch.no_grad(): v0 = x.flatten()", "v0[0] += 1", "x += b"],
    ]
    assert verdicts(setting, [Program((9, 9, 4), lines) for lines in programs]) == [("same", None)] * len(programs)


def test_a_hook_sees_the_whole_gradient_through_a_reentrant_checkpoint():
    lines = ["v0 = lin(a)", "v1 = checkpoint(lin, v0, use_reentrant=True)"]
    lines.append("lin.weight.register_post_accumulate_grad_hook(halve)")
    assert verdicts(Setting((2, 1, 1)), [Program((9, 9, 4), lines)]) == [("listed", None)]


@pytest.mark.parametrize(
    "setting", [Setting(), Setting((2, 1, 1)), Setting(budget=12_000)], ids=["one", "two", "a budget"]
)
def test_a_write_after_new_data_reaches_the_right_memory_or_is_refused(setting):
    restored = "old = v0.data; v0.data = old + 1; v0.data = old"
    programs = [
        ["v0 = a.chunk(2, -1)[0]", restored, "v0 += 1"],
        ["v0 = lin(a).t()", restored, "v0[:2] += 1"],
        ["v0 = a * 1", "v1 = first(v0)", "v0.data = v0.detach() * 2", "v0.add_(1)", "v1.mul_(3)"],
        ["v0 = a[:3]", "v0.data = a[3:6]", "v0 += 1"],
    ]
    found = verdicts(setting, [Program((9, 9, 4), lines) for lines in programs])
    assert found == [("same", None)] * 3 + [("refused", None)]


@pytest.mark.parametrize("setting", [Setting(), Setting((2, 1, 1))], ids=["one", "two"])
def test_a_gathered_write_may_save_its_result_for_backward(setting):
    lines = ["v0 = lin(a).t()", "v1 = utils.scatter(v0, e[1], 0, n, 'max')"]
    assert verdicts(setting, [Program((6, 6, 6), lines)]) == [("same", None)]


def test_a_table_takes_a_copy_of_its_new_data():
    lines = ["v0 = x * 2", "v1 = emb.weight", "v1.data = v0.detach()", "v0[1] = 3.0"]
    assert verdicts(Setting(tables=True), [Program((9, 9, 4), lines)]) == [("listed", None)]
