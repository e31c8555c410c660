"""The base class of the kernels' differentiable functions."""

import torch


class Function(torch.autograd.Function):
    """For plain tensors outside `torch.func` transforms, so `apply` skips the Python that looks for others."""

    apply = vars(torch._C._FunctionBase)["apply"]
