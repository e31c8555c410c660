"""The search for a row's repeated columns, on several threads."""

import torch

from scalegnn_kernels import Csr
from scalegnn_kernels.numbering import Repeats


def test_one_repeat_is_found_whichever_thread_has_its_row():
    for row in (0, 150, 299):
        indices = torch.arange(3).repeat(300)
        indices[3 * row + 2] = 0
        marks = Repeats(Csr(3 * torch.arange(301), indices.int(), 3)).among(torch.arange(300))
        assert marks.nonzero().tolist() == [[3 * row + 2]]
