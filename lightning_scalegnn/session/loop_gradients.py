"""The backward passes of a plain loop, through `fabric.backward` or bare, and when the replicas average them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_scalegnn.session.loop_session import LoopSession
from lightning_scalegnn.tensor.rules import autograd
from lightning_scalegnn.utils.callsite import users_line
from lightning_scalegnn.utils.patching import replaced


class LoopGradients:
    """Runs each backward pass inside the session's brackets.

    Args:
        on_backward: Called for each pass that trains the loop's models.
        is_training_batch: Returns whether the open step trains on a loader's batch.

    Attributes:
        checks_leaves: Whether the next pass looks for parameters that were not set up.
    """

    def __init__(
        self, session: LoopSession, on_backward: Callable[[], None], is_training_batch: Callable[[], bool]
    ) -> None:
        self._session = session
        self._members = session.members
        self._on_backward = on_backward
        self._is_training_batch = is_training_batch
        self._torch_backward = autograd._torch_backward
        self._is_in_backward = False
        self._unsynced: list[nn.Module] = []
        self.checks_leaves = False

    def watching(self) -> AbstractContextManager[None]:
        """For the length of the run, in which it sees every call of torch's `backward`."""
        return replaced(autograd, "_torch_backward", self._any_backward)

    @contextmanager
    def unsynced(self, model: nn.Module) -> Iterator[None]:
        """Around backward passes after which this model's gradients need not be the mean over the replicas yet."""
        self._unsynced.append(model)
        try:
            yield
        finally:
            self._unsynced.pop()

    def backward(self, loss: Tensor, run: Callable[[], object]) -> None:
        """`run` is the precision's backward pass."""
        session = self._session
        self._note_backward(loss)
        syncs = self._syncs()
        with self._running(), session.backward() if syncs else session.own_backward():
            run()
        if not syncs:
            session.note_own_gradients()

    def _any_backward(self, outputs: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for torch's. A bare `loss.backward()` is the loop's if it reaches a model that was set up."""
        if self._is_in_backward:
            return self._torch_backward(outputs, *args, **kwargs)
        session = self._session
        leaves = self._members.leaves()
        before = _gradient_marks(leaves)
        if self._is_training_batch():
            self._check_leaves(outputs)
        with self._running(), session.own_backward():
            self._torch_backward(outputs, *args, **kwargs)
        if _gradient_marks(leaves) == before:
            return None
        if session.scaler is not None:
            raise RuntimeError(
                f"At {users_line()}, `backward` is called on a loss that was not scaled, which this precision needs. "
                "Call `fabric.backward(loss)` instead."
            )
        self._note_backward(outputs)
        session.note_own_gradients()
        if self._syncs():
            session.average()
        return None

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._is_in_backward = True
        try:
            yield
        finally:
            self._is_in_backward = False

    def _note_backward(self, outputs: object) -> None:
        self._check_leaves(outputs)
        self._session.before_backward()
        self._on_backward()

    def _check_leaves(self, outputs: object) -> None:
        if self.checks_leaves and self._session.world.size > 1:
            self._members.require_known_leaves(outputs)
        self.checks_leaves = False

    def _syncs(self) -> bool:
        """Averaging early changes nothing, so it is put off only if no trained model asks for it."""
        if not self._unsynced or self._session.pool.replicas == 1:
            return True
        others = [model for model in self._members.children() if model not in self._unsynced]
        return any(parameter.requires_grad for model in others for parameter in model.parameters())


def _gradient_marks(leaves: Iterable[Tensor]) -> list[tuple[int, int] | None]:
    """They change when a backward pass reaches any of the leaves."""
    return [None if leaf.grad is None else (id(leaf.grad), leaf.grad._version) for leaf in leaves]
