"""A run, with no Trainer in sight. A loop says when things happen, and its `Session` knows how."""

from lightning_scalegnn.session.decisions import Flags
from lightning_scalegnn.session.options import Driver, Options
from lightning_scalegnn.session.session import TRAINING, Session
from lightning_scalegnn.session.steps import Position
