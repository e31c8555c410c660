"""The call of a script. Its interpreter skips `__torch_function__`, so a patch leads each call here."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.overrides import handle_torch_function
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.tensor.fallback import explained
from lightning_scalegnn.tensor.scripted.primitives import STORED
from lightning_scalegnn.tensor.scripted.signature import Signature
from lightning_scalegnn.tensor.scripted.translation import translate
from lightning_scalegnn.tensor.scripted.values import Untranslatable
from lightning_scalegnn.tensor.sharded import ShardedTensor


class _State(threading.local):
    depth = 0  # of the TorchScript calls that are running
    refusal: RuntimeError | None = None


class _Translation:
    """A script as a Python function. It does not refer to the script, and so goes when that does."""

    def __init__(self, script: Any) -> None:
        self._signature = Signature(script)
        self._function = translate(script.inlined_graph)
        self._remark = f"The call is inside the script `{_name_of(script)}`."

    def bound(self, script: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Callable[[], Any]:
        return partial(self._run, self._signature.bind(script, args, kwargs))

    def _run(self, inputs: Sequence[object]) -> Any:
        with explained(self._remark):
            return self._function(*inputs)


_STATE = _State()
_TRANSLATIONS: WeakKeyDictionary[Any, _Translation | str] = WeakKeyDictionary()  # or why the script has none


def is_running() -> bool:
    """Whether this thread is inside TorchScript's own interpreter."""
    return _STATE.depth > 0


def kept(refusal: RuntimeError) -> RuntimeError:
    """`refusal`, which the call will raise again, since TorchScript drops the text of an error."""
    if is_running():
        _STATE.refusal = refusal
    return refusal


def translated(script: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Callable[[], Any] | None:
    """What makes this call in Python; `None` if it is left to TorchScript."""
    if not (_ours_among(args, kwargs) or _may_read_stored(script)):
        return None
    try:
        return _translation_of(script).bound(script, args, kwargs)
    except Untranslatable:
        return None


def call(native: Callable[..., Any], script: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """In place of `native`, the `__call__` of a scripted or traced function or method."""
    ours = _ours_among(args, kwargs)
    if not ours:
        in_python = translated(script, args, kwargs) if _may_read_stored(script) else None
        return _interpreted(native, script, args, kwargs) if in_python is None else in_python()
    try:
        run = _translation_of(script).bound(script, args, kwargs)
    except Untranslatable as cause:
        remark = f"Only TorchScript itself can run the script `{_name_of(script)}`, because {cause}."
    else:
        return run()
    with explained(remark):
        return handle_torch_function(script, ours, *args, **kwargs)


def _translation_of(script: Any) -> _Translation:
    translation = _TRANSLATIONS.get(script)
    if translation is None:
        try:
            translation = _Translation(script)
        except Untranslatable as cause:
            translation = str(cause)
        _TRANSLATIONS[script] = translation
    if isinstance(translation, str):
        raise Untranslatable(translation)
    return translation


def _interpreted(native: Callable[..., Any], script: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    _STATE.depth += 1
    try:
        return native(script, *args, **kwargs)
    except RuntimeError:
        refusal = _STATE.refusal
        if refusal is None:
            raise
        raise refusal from None
    finally:
        _STATE.depth -= 1
        if not is_running():
            _STATE.refusal = None


def _name_of(script: Any) -> str:
    if not hasattr(script, "owner"):
        return script.name
    return f"{script.schema.arguments[0].type.name()}.{script.name}"


def _may_read_stored(script: Any) -> bool:
    """Whether it may be a method of a module in which a script has left a sharded tensor."""
    return len(STORED) > 0 and hasattr(script, "owner")


def _ours_among(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    """This package's tensors, which hold no memory that TorchScript could read."""
    ours = []
    for value in (*args, *kwargs.values()):
        leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
        ours += [leaf for leaf in leaves if _is_ours(leaf)]
    return ours


def _is_ours(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return isinstance(value, ShardedTensor) or getattr(type(value), "outranks_sharded", False)
