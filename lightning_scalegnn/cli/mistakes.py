"""Turns a user's mistake into one message. A bug keeps its traceback."""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import lightning.fabric.utilities.exceptions
import lightning_fabric.utilities.exceptions

from lightning_scalegnn.tensor.fallback import GatherError


class Mistake(Exception):
    """Something that the user can put right on the command line."""


_ALWAYS = (
    Mistake,
    GatherError,
    lightning.fabric.utilities.exceptions.MisconfigurationException,
    lightning_fabric.utilities.exceptions.MisconfigurationException,
)
_LIBRARIES = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "jsonargparse.")
_REFUSERS = ("lightning_scalegnn.", *_LIBRARIES)
_UNION = "Does not validate against any of the Union subtypes"
_CLASS_FORMS = r"a class path|a dict with"  # jsonargparse lists these for each class that a value is not


@contextmanager
def told_once() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not _is_mistake(error) or os.environ.get("SCALEGNN_TRACEBACK"):
            raise
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"scalegnn: error: {error}", file=sys.stderr)
        else:
            time.sleep(5)  # A launcher ends every rank when one fails, so let the first one speak.
        raise SystemExit(2) from None


@contextmanager
def unwrapped() -> Iterator[None]:
    """jsonargparse reports a constructor's error as one of many reasons why a value has none of an option's types."""
    try:
        yield
    except ValueError as error:
        if not str(error).startswith(_UNION):
            raise
        cause: BaseException = error
        while str(cause).startswith(_UNION) and cause.__cause__ is not None:
            cause = cause.__cause__  # the error of the first type that was tried
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(cause.__traceback__)]
        if all(module.startswith("jsonargparse.") for module in modules):
            raise Mistake(_reasons(str(error))) from error
        constructor = next((module for module in modules if not module.startswith(_LIBRARIES)), None)
        if constructor is None or constructor.startswith("lightning_scalegnn."):
            raise Mistake(str(cause)) from cause
        raise cause from cause.__cause__  # The user's own class keeps its traceback.


def _reasons(message: str) -> str:
    noise = rf"{_UNION}|Expected a <class|Not a valid subclass|{_CLASS_FORMS}"
    reasons = [reason for reason in re.findall(r"^ *- (.*)", message, re.MULTILINE) if not re.match(noise, reason)]
    return "; or: ".join(reasons) or message


def condensed(message: str) -> str:
    """jsonargparse's tree of every type that a value failed to be, as one line."""
    keys = re.findall(r'Parser key "(.*?)"', message)
    message = re.sub(r"(Problem with given class_path .*:)\n +", r"\1 ", message)
    message = re.sub(r'(Parser key ".*":)\n +(?=\w)', r"\1\n- ", message)
    nodes = rf"Parser key|Does not validate|{_CLASS_FORMS}|Expected a (path but|<class '(NoneType|str)'>$)"
    reasons = [reason for reason in re.findall(r"^ *- (.*)", message, re.MULTILINE) if not re.match(nodes, reason)]
    if not keys or not reasons:
        return message
    if missing := re.match(r"the following arguments are required: (.*)", reasons[0]):
        return f"Pass {', '.join(f'`--{keys[0]}.{name}`' for name in missing[1].split(', '))}, which has no default."
    given = re.search(r"Given value: (?!Namespace|NestedArg|\{)(.*)", message)
    return f"`--{'.'.join(keys)}`{f' is {given[1]}' if given else ''}: {'; or: '.join(reasons)}"


def _is_mistake(error: Exception) -> bool:
    """Whether this package or Lightning refused something, in words meant for the user."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_refusal = frame.f_globals.get("__name__", "").startswith(_REFUSERS)
    was_raised = (traceback.extract_tb(error.__traceback__)[-1].line or "").startswith("raise ")
    is_about_input = isinstance(error, ValueError | TypeError | OSError | MemoryError)
    return isinstance(error, _ALWAYS) or (is_refusal and was_raised and is_about_input)
