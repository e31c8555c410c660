"""The card picks, with a planted clock and stand-ins for the Triton kernels."""

import shutil
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import triton_cases
from pass_cases import assert_pass_matches, random_operands
from sparse_cases import to_dense
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from scalegnn_kernels import Csr, attention, jit, maxima, product, row_pass, spmm
from scalegnn_kernels.gpu import guard, picks
from scalegnn_kernels.gpu.tiles import TILES

PRODUCT = product.function._multiply_in_triton
FIRST, SECOND, *_ = SHAPES = [str(tile) for tile in TILES]
CPU = torch.device("cpu")


class PlantedCard:
    """Its forms take the seconds that a test states, and 1 otherwise."""

    def __init__(self, monkeypatch):
        self.name = "Planted 80GB"
        self.seconds = {}
        self.faults = {}
        self.ran = []
        self.timed = Counter()
        self._monkeypatch = monkeypatch
        self._reference = PRODUCT.reference
        monkeypatch.setattr(picks, "CARDS", {"cpu": picks.Card(lambda _: self.name, self._clock)})
        monkeypatch.setattr(PRODUCT, "kernel", lambda *args, tile: self._run(str(tile), args))
        monkeypatch.setattr(PRODUCT, "reference", lambda *args: self._run("torch", args))
        self.restart()

    def restart(self):
        """As a new process would start."""
        for name, value in (("picked", {}), ("checked", set()), ("failed", False)):
            self._monkeypatch.setattr(PRODUCT, name, value)
        self.timed.clear()

    def multiply(self, width=8, degree=5, dtype=torch.float32):
        """The form that gave the result, which is right."""
        matrix = Csr(torch.arange(31) * degree, torch.randint(40, (30 * degree,)), 40)
        dense = torch.randint(4, (40, width)).to(dtype)
        assert torch.equal(spmm(matrix, dense).double(), to_dense(matrix) @ dense.double())
        return self.ran[-1]

    def _run(self, form, args):
        self.ran.append(form)
        return self.faults.get(form, lambda out: out)(self._reference(*args))

    def _clock(self, call):
        call()
        self.timed[self.ran[-1]] += 1
        return self.seconds.get(self.ran[-1], 1.0) / 1000


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jit, "NUMBA_DEVICES", set())
    monkeypatch.setattr(guard, "TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr(picks, "LEAST_ELEMENTS", 256)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The Triton kernel")
        yield PlantedCard(monkeypatch)


@pytest.mark.parametrize("fastest", [*SHAPES, "torch"])
def test_the_fastest_form_runs_and_is_timed_once(card, fastest):
    card.seconds[fastest] = 0.5
    assert card.multiply() == fastest
    assert card.timed.keys() == {*SHAPES, "torch"}
    card.timed.clear()
    card.ran.clear()
    card.multiply()
    assert card.ran == [fastest] and not card.timed


def test_a_gain_within_the_noise_keeps_the_first_shape(card):
    card.seconds["torch"] = 0.99
    assert card.multiply() == FIRST


def test_a_later_process_times_nothing(card):
    card.seconds[SECOND] = 0.5
    card.multiply()
    card.restart()
    card.seconds = {"torch": 0.1}
    assert card.multiply() == SECOND and not card.timed


@pytest.mark.parametrize("other", [{"width": 9}, {"degree": 17}, {"dtype": torch.float16}])
def test_other_work_has_a_pick_of_its_own(card, other):
    card.seconds = {SECOND: 0.5}
    card.multiply()
    card.seconds = {"torch": 0.5}
    assert [card.multiply(**other), card.multiply(), card.multiply(degree=6)] == ["torch", SECOND, SECOND]


def test_another_card_picks_anew(card):
    card.multiply()
    card.restart()
    card.name = "Another/../card"
    card.seconds["torch"] = 0.5
    assert card.multiply() == "torch"
    assert [pick.best for pick in picks.stored(CPU)] == ["torch"]


def test_a_slow_form_is_timed_twice_and_the_others_more(card):
    card.seconds["torch"] = 3000
    card.multiply()
    assert card.timed["torch"] == 2 < card.timed[FIRST] < 10


def test_widths_that_keep_changing_are_left_to_torch(card, monkeypatch):
    monkeypatch.setattr(guard, "MOST_WIDTHS", 3)
    monkeypatch.setattr(PRODUCT, "widths", set())
    assert [card.multiply(width) for width in (8, 9, 10)] == [FIRST] * 3
    card.ran.clear()
    for width in (11, 12, 9):
        card.multiply(width)
    assert card.ran == ["torch", "torch", FIRST]


def test_little_work_is_not_timed(card):
    card.seconds["torch"] = 0.5
    assert card.multiply(width=1) == FIRST and not card.timed


def test_a_device_without_a_clock_takes_the_first_shape(card):
    picks.CARDS.clear()
    assert card.multiply() == FIRST


def test_a_deterministic_run_takes_the_first_shape_whatever_was_picked(card):
    card.seconds["torch"] = 0.5
    card.multiply()
    torch.use_deterministic_algorithms(True)
    try:
        assert card.multiply() == FIRST
    finally:
        torch.use_deterministic_algorithms(False)


def raising(error):
    def fault(_):
        raise error

    return fault


@pytest.mark.parametrize("fault", [torch.neg, raising(RuntimeError("cannot compile")), raising(torch.OutOfMemoryError)])
def test_a_shape_that_is_wrong_or_fails_never_wins(card, fault):
    card.seconds[SECOND] = 0.1
    card.faults[SECOND] = fault
    assert card.multiply() == FIRST and not PRODUCT.failed
    assert SECOND not in picks.stored(CPU)[0].seconds


def test_a_stored_shape_is_still_checked(card):
    card.seconds[SECOND] = 0.5
    card.multiply()
    card.restart()
    card.faults[SECOND] = torch.neg
    with pytest.warns(RuntimeWarning, match="cannot be used"):
        assert card.multiply() == "torch"


@pytest.mark.parametrize(
    "text", [b"", b"\xff", b"[]", b"{}", b'{"operation": "", "kind": "", "best": "warps=3", "seconds": {"warps=3": 1}}']
)
def test_a_damaged_pick_is_made_again(card, text):
    card.seconds[SECOND] = 0.5
    card.multiply()
    [path] = picks.folder(CPU).iterdir()
    path.write_bytes(text)
    card.restart()
    assert card.multiply() == SECOND and card.timed
    assert [pick.best for pick in picks.stored(CPU)] == [SECOND]


def test_a_pick_serves_its_process_where_nothing_can_be_written(card, tmp_path):
    (tmp_path / "scalegnn").touch()
    card.seconds[SECOND] = 0.5
    card.multiply()
    card.timed.clear()
    assert card.multiply() == SECOND and not card.timed


def check_pass(device):
    """Without dropout, for which torch's form would call another kernel."""
    assert_pass_matches(random_operands((5, 7), device=device), norm="layer", activation="relu")


CHECKS = [check_pass, triton_cases.check_product, triton_cases.check_dropout, triton_cases.check_entry_dots]
CHECKS += [triton_cases.check_maxima, triton_cases.check_attention]


def race_stand_ins(monkeypatch, seconds_of_torch):
    """The stand-ins for the kernels are right, and take a second. Returns the list of torch's timed calls."""
    kernel_calls = []
    timed = []

    def clock(call):
        kernel_calls.clear()
        result = call()
        if kernel_calls:
            return 1.0
        timed.append(result)
        return seconds_of_torch

    def stand_in(guarded):
        return lambda *args, tile=None: kernel_calls.append(tile) or guarded.reference(*args)

    for guarded in triton_cases.GUARDS:
        for name, value in (("kernel", stand_in(guarded)), ("picked", {}), ("checked", set())):
            monkeypatch.setattr(guarded, name, value)
    monkeypatch.setattr(picks, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(picks, "_FIRST_HEAT", 32)
    picks.CARDS["cpu"] = picks.Card(lambda _: "card", clock)
    return timed


@pytest.mark.parametrize("check", CHECKS)
def test_each_operation_lets_torch_win(card, monkeypatch, check):
    """So the parts that it gets in its heats are valid arguments."""
    race_stand_ins(monkeypatch, 0.5)
    check("cpu")
    assert {pick.best for pick in picks.stored(CPU)} == {"torch"}


@pytest.mark.parametrize("check", [check for check in CHECKS if check is not triton_cases.check_product])
def test_a_slow_torch_form_never_gets_a_large_call_whole(card, monkeypatch, check):
    """On a whole graph, attention's would take minutes, and dropout's several times the memory of the step."""
    timed = race_stand_ins(monkeypatch, 1.1)
    check("cpu")
    assert all(pick.seconds.keys() == {*SHAPES} for pick in picks.stored(CPU))
    assert len(timed) == 2 * len(picks.stored(CPU)) > 0


def test_heats_grow_from_a_bounded_part():
    assert picks.CallSizes(torch.float32, 4, picks._FIRST_HEAT // 4).heats() == []
    assert picks.CallSizes(torch.float32, 17, 3, picks._FIRST_HEAT).heats() == [1 / 64, 1 / 16, 1 / 4]


def test_torchs_results_are_contiguous_as_a_kernels_are(card, monkeypatch):
    """Ranks may pick differently, and then add up each other's results."""
    race_stand_ins(monkeypatch, 0.5)
    matrix = Csr(torch.arange(7), torch.arange(6), 6)
    x = torch.randn(5, 6).t()
    assert row_pass(x, activation="relu").is_contiguous()
    assert maxima.matched_sums(matrix, x, x, None).is_contiguous()


def test_a_kernel_takes_over_when_torchs_form_runs_out_of_memory(card):
    card.seconds["torch"] = 0.5
    assert card.multiply() == "torch"
    card.faults["torch"] = raising(torch.OutOfMemoryError)
    assert card.multiply() == FIRST
    card.ran.clear()
    card.multiply()
    assert card.ran == [FIRST] and not PRODUCT.failed


def test_torchs_product_does_not_make_python_repeat_other_warnings(card):
    card.seconds["torch"] = 0.5
    card.multiply()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            card.multiply()
    assert len(caught) == 1


@pytest.mark.parametrize("is_checked", [False, True])
def test_a_selective_checkpoint_saves_no_product_of_a_check_or_a_race(card, is_checked):
    """It hands the saved products back in order, and the second pass has neither check nor race."""
    matrix = Csr(torch.arange(31) * 5, torch.randint(30, (150,)), 30)
    x = torch.randn(30, 8, requires_grad=True)
    weight = torch.randn(8, 8)
    if is_checked:
        spmm(matrix, x)
        PRODUCT.picked.clear()
        shutil.rmtree(picks.folder(CPU))

    def block(x):
        return (spmm(matrix, x) @ weight).sin()

    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    out = checkpoint(block, x, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), torch.autograd.grad(block(x).sum(), x))


def test_edges_without_features_fail_no_check(card, monkeypatch):
    race_stand_ins(monkeypatch, 1.1)
    matrix = Csr(torch.arange(7), torch.arange(6), 6)
    table = torch.randn(6, 2, 3, requires_grad=True)
    operands = attention.Operands(table, table, edge=torch.ones(6, 0), projection=torch.ones(2, 3, 0))
    attention.attend(matrix, operands).out.sum().backward()
    torch.testing.assert_close(table.grad, torch.ones_like(table))


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_each_operation_races_on_a_gpu(check, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(picks, "LEAST_ELEMENTS", 1)
    for guarded in triton_cases.GUARDS:
        monkeypatch.setattr(guarded, "picked", {})
    check("cuda")
    found = picks.stored(torch.device("cuda", 0))
    assert found and all(pick.seconds.keys() == {*SHAPES, "torch"} for pick in found)
