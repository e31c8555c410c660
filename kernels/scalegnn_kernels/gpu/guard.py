"""Running a Triton kernel only while it has been seen to work."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scalegnn_kernels import gpu

# AMD's GPUs are "cuda" devices too.
TRITON_DEVICES = {"cuda"}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Relative to a result's largest element. It allows for sums in another order.
_TOLERANCE = 1e-4
# Below this a value stands for minus infinity, and says nothing of a result's size.
_ABSENT = -1e38
_PRODUCTS = {torch.einsum, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm}


class Guard:
    """A function that launches Triton kernels, with the plain-torch one that it must agree with.

    Args:
        name: `"operation.function"`, which names a function in that operation's `gpu.py`.
        reference: Takes the same arguments, of which the first is a tensor.
        example: Turns arguments into small ones that select the same compiled code, and reach all its branches.
    """

    def __init__(self, name: str, reference: Callable[..., Any], example: Callable[..., tuple[Any, ...]]) -> None:
        self.name, self.reference, self.example = name, reference, example
        self.kernel: Callable[..., Any] | None = None
        self.checked: set[Hashable] = set()
        self.failed = False

    def __call__(self, *args: Any) -> Any:
        if self.failed or args[0].device.type not in TRITON_DEVICES:
            return self.reference(*args)
        try:
            # Triton launches on the current device, wherever the tensors are.
            with torch.cuda.device_of(args[0]):
                return self._checked_kernel(args)(*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.failed, reason = True, f"{type(error).__name__}: {error}"
        message = f"The Triton kernel '{self.name}' cannot be used, so slower torch operations replace it. {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self.reference(*args)

    def _checked_kernel(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        if self.kernel is None:
            operation, function = self.name.split(".")
            self.kernel = getattr(getattr(gpu, operation), function)
        if (variant := (args[0].device, _variant(args))) not in self.checked:
            with torch.inference_mode(False), torch.no_grad():
                example = self.example(*args)
                got = self.kernel(*example)
                with _ExactProducts(), torch.autocast(args[0].device.type, enabled=False):
                    expected = self.reference(*example)
                _compare(got, expected)
            self.checked.add(variant)
        return self.kernel


class _ExactProducts(TorchFunctionMode):
    """Multiplies in float64. With TF32 allowed, a reference would be too coarse to confirm a sound kernel.

    Switching TF32 off instead would change the products of other threads.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS:
            return func(*args, **kwargs or {})
        dtype = next(value.dtype for value in args if isinstance(value, Tensor))
        wide = [value.double() if isinstance(value, Tensor) else value for value in args]
        return func(*wide, **kwargs or {}).to(dtype)


def _variant(value: Any) -> Hashable:
    """What selects the compiled code: dtypes, widths, options and absent operands, but no lengths or numbers."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape[1:]
    if isinstance(value, tuple | list):
        return tuple(map(_variant, value))
    return value if isinstance(value, str | bool | None) else ()


def _compare(got: Any, expected: Any) -> None:
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            _compare(*pair)
    elif expected is not None and expected.is_floating_point():
        rounding = 2 * torch.finfo(expected.dtype).eps
        noise = _TOLERANCE * max(1.0, float(expected.masked_fill(expected.double() < _ABSENT, 0).abs().max()))
        torch.testing.assert_close(got.to(expected.dtype), expected, rtol=rounding, atol=noise)
    else:
        torch.testing.assert_close(got, expected)
