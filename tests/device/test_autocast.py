"""Both mixed precisions on the simulated device, which has CUDA's autocast lists, against plain PyG there."""

import math
import os
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from test_simulated_sweeps import UNSUPPORTED, TorchOnDevice, kept_grid
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import graphs, mixed_precision, simulated_ranks
from support.cases import attention, autocast, layers, messages, rules
from support.marks import long, needs_triton
from support.mixed_precision import Mixed, TorchRefuses
from support.shards import plain_batch, sharded_batch
from support.training import QUIET, Classifier, Residual

pytestmark = needs_triton

ONE, TWO = (1, 1, 1), (2, 1, 1)
HALF, BRAIN = Mixed(torch.float16, is_hidden=True), Mixed(torch.bfloat16, is_hidden=True)
