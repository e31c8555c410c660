"""TorchScript on a batch's tensors. A script is translated into calls of torch's Python functions, which have rules."""

from lightning_scalegnn.tensor.scripted.calls import call, is_running, kept, translated
