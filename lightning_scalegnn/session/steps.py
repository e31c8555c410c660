"""Keeps the ranks of a replica alike through a step: in their random numbers, and in the collectives that they run."""

from typing import NamedTuple

from lightning_scalegnn.session.generators import Draws, Generators
from lightning_scalegnn.session.grids import GridPool
from lightning_scalegnn.utils.randomness import RandomStream
from scalegnn_kernels import mix


class Position(NamedTuple):
    """How far training has come."""

    epoch: int = 0
    step: int = 0  # within the epoch


class Lockstep:
    """The generators and the ledger of one run. A step starts with equal generators and an empty digest."""

    def __init__(self, pool: GridPool, generators: Generators, random: RandomStream) -> None:
        self._pool = pool
        self._ledger = pool.world.ledger
        self._replica = pool.replica(training=True)
        self._replicas = pool.across_replicas(training=True)
        self._generators = generators
        self._random = random
        self.draws = Draws(generators)
        self._tickets_seen = 0  # of this step, by `note_draws`

    def split_generators(self, position: Position, *moment: int) -> None:
        """Replica 0 keeps the stream that one device would have. The others get their own, from no stored state."""
        if self._replicas.rank > 0:
            self._generators.seed(mix(self._random.seed, self._replicas.rank, *position, *moment))
            self.draws.settle()

    def join_generators(self) -> None:
        """Collective. All ranks take rank 0's."""
        self._generators.align(self._pool.world.everyone)
        self.draws.settle()
        self.draws.are_expected = True

    def start_training_step(self, position: Position) -> None:
        sample = position.step * self._replicas.size + self._replicas.rank
        self._random.start_batch((position.epoch, sample))
        if self._replica.size == 1:
            self.split_generators(position)
            self._start_digest(0)
            return
        self.draws.look()
        self.split_generators(position)
        if self.draws.are_expected:
            self._generators.align(self._replica)
        checksum = self.draws.settle()
        self._start_digest(0 if self.draws.are_expected else checksum)

    def finish_training_step(self) -> None:
        if self._replica.size > 1 and self.draws.look(self._random.tickets):
            checksum, _ = self._ledger.generators
            self._ledger.generators = checksum, True

    def note_draws(self) -> None:
        """Before backward, in a step where one rank may have drawn alone. Those that drew must have ended alike."""
        if self._replica.size > 1:
            has_drawn = self.draws.look(self._random.tickets - self._tickets_seen)
            self._tickets_seen = self._random.tickets
            self._ledger.generators = self.draws.settle(), has_drawn

    def after_backward(self) -> None:
        """Align generators that backward has found to differ, since the hooks around the optimizer may draw too."""
        if self._ledger.generators_differ:
            self._ledger.generators_differ = False
            self.draws.look()
            self._generators.align(self._replica)

    def start_evaluation_step(self) -> None:
        self._random.start_batch(None)
        if self._pool.world.size > 1:
            self._generators.align(self._pool.replica(training=False))
            self.draws.settle()
        self._start_digest(0)

    def finish_evaluation_step(self) -> None:
        if self._pool.world.size > 1:
            self.draws.settle()

    def _start_digest(self, generators: int) -> None:
        """`generators` is their checksum, or 0 if they were just aligned."""
        self._tickets_seen = 0
        ledger = self._ledger
        ledger.generators = generators, False
        ledger.generators_differ = False
        ledger.digest = 0
        ledger.links_replicas = False
