"""Running a Triton kernel only while it has been seen to work, in the shape that the card has picked."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from scalegnn_kernels import gpu
from scalegnn_kernels.gpu import picks, tiles

# AMD's GPUs are "cuda" devices too.
TRITON_DEVICES = {"cuda"}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TORCH = "torch"  # the name of the reference among the forms that a card picks from
MOST_WIDTHS = 32  # that one kernel is compiled for in a process
_SHAPES = {str(tile): tile for tile in tiles.TILES}
_FIRST_SHAPE = str(tiles.TILES[0])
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
        work: Turns arguments into their sizes. If it is given, the function also takes a `tile`, and the card picks
            one of the tiles or the reference. None of them may write to its arguments.
        part: Turns a share and arguments into that share of them, for a reference that is costly on a large call.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        example: Callable[..., tuple[Any, ...]],
        work: Callable[..., picks.CallSizes] | None = None,
        part: Callable[..., tuple[Any, ...]] | None = None,
    ) -> None:
        self.name = name
        self.reference = reference
        self.example = example
        self.work = work
        self.part = part
        self.kernel: Callable[..., Any] | None = None
        self.checked: set[Hashable] = set()
        self.picked: dict[Hashable, str] = {}
        self.widths: set[int] = set()
        self.failed = False

    def __call__(self, *args: Any) -> Any:
        if self.failed or args[0].device.type not in TRITON_DEVICES:
            return self.reference(*args)
        work = None if self.work is None else self.work(*args)
        if work is not None and not self._compiles_for(work.width):
            return self._run_torch(args)
        try:
            # Triton launches on the current device, wherever the tensors are.
            with torch.cuda.device_of(args[0]):
                variant = _variant(args)
                form = self._form_for(variant, work, args)
                if work is not None and form == TORCH:
                    # It needs more memory than the kernel, and may have won on a smaller call or an emptier card.
                    with contextlib.suppress(torch.OutOfMemoryError):
                        return self._run_torch(args)
                    form = self.picked[args[0].device, variant, work.kind()] = _FIRST_SHAPE
                return self._run(form, variant, args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.failed = True
            message = f"The Triton kernel '{self.name}' cannot be used, so slower torch operations replace it."
            warnings.warn(f"{message} {type(error).__name__}: {error}", RuntimeWarning, stacklevel=2)
        return self.reference(*args)

    def _compiles_for(self, width: int) -> bool:
        """A kernel with shapes is compiled for each width, and one that comes from the batch is new in every step."""
        if len(self.widths) < MOST_WIDTHS:
            self.widths.add(width)
        return width in self.widths

    def _form_for(self, variant: Hashable, work: picks.CallSizes | None, args: tuple[Any, ...]) -> str:
        device = args[0].device
        if work is None or not picks.is_timed(device, work):
            return _FIRST_SHAPE
        key = (device, variant, work.kind())
        if key not in self.picked:
            forms = {shape: functools.partial(self._run, shape, variant, args) for shape in _SHAPES}
            forms[TORCH] = functools.partial(self._run_torch, args)
            heats = {TORCH: self._heats(work, args)}
            with _unobserved():
                self.picked[key] = picks.pick(self.name, work.kind(), repr(variant), device, forms, heats)
        return self.picked[key]

    def _heats(self, work: picks.CallSizes, args: tuple[Any, ...]) -> Iterator[Callable[[], Any]]:
        if self.part is not None:
            for share in work.heats():
                yield functools.partial(self._run_torch, self.part(share, *args))

    def _run_torch(self, args: tuple[Any, ...]) -> Any:
        """Its results would have the strides of its arguments, where a kernel's are contiguous."""
        return _contiguous(self.reference(*args))

    def _run(self, shape: str, variant: Hashable, args: tuple[Any, ...]) -> Any:
        if self.kernel is None:
            operation, function = self.name.split(".")
            self.kernel = getattr(getattr(gpu, operation), function)
        key = (args[0].device, variant, shape)
        if key not in self.checked:
            # The example is small, and must reach the code for hubs all the same.
            self._check(_SHAPES[shape]._replace(split_from=0), args)
            self.checked.add(key)
        return self._launch(_SHAPES[shape], args)

    def _launch(self, tile: tiles.WarpTile, args: tuple[Any, ...]) -> Any:
        assert self.kernel is not None
        return self.kernel(*args) if self.work is None else self.kernel(*args, tile=tile)

    def _check(self, tile: tiles.WarpTile, args: tuple[Any, ...]) -> None:
        with _unobserved(), torch.inference_mode(False), torch.no_grad():
            example = self.example(*args)
            with _ExactProducts(), torch.autocast(args[0].device.type, enabled=False):
                _compare(self._launch(tile, example), self.reference(*example))


def _unobserved() -> contextlib.AbstractContextManager[Any]:
    """For work that only a first call does. A selective checkpoint would replay its products in place of others."""
    return _disable_current_modes()


class _ExactProducts(TorchFunctionMode):
    """Multiplies in float64. With TF32 allowed, dense products would be too coarse to confirm a sound kernel.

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


def _contiguous(result: Any) -> Any:
    """Of a tensor, `None`, or a list or a named tuple of them."""
    if isinstance(result, list):
        return list(map(_contiguous, result))
    if isinstance(result, tuple):
        return type(result)(*map(_contiguous, result))
    return None if result is None else result.contiguous()


def _compare(got: Any, expected: Any) -> None:
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            _compare(*pair)
    elif expected is not None and expected.is_floating_point() and expected.numel():
        rounding = 2 * torch.finfo(expected.dtype).eps
        noise = _TOLERANCE * max(1.0, float(expected.masked_fill(expected.double() < _ABSENT, 0).abs().max()))
        torch.testing.assert_close(got.to(expected.dtype), expected, rtol=rounding, atol=noise)
    else:
        torch.testing.assert_close(got, expected)
