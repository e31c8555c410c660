"""Makes a random program that is valid in plain torch, and runs one."""

import re
import string
import traceback
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from support.fuzz import templates
from support.fuzz.scope import SHAPES, compiled, graph, new_net, scope, variables

ODD_FLAGS = "has a view without grad"  # a key of the results


class Program(NamedTuple):
    shape: tuple
    lines: list

    def with_other_sizes(self):
        """The same lines on more nodes and edges, with the same features."""
        nodes, edges, features = self.shape
        return self._replace(shape=(nodes + 3, edges + (3 if edges == nodes else 8), features))

    def __str__(self):
        return f"{self.shape}: {' ;; '.join(self.lines)}"


def counted(line):
    """The line with its writes through `.data` seen by autograd.

    Where torch then refuses to go backward, it would have used values that forward never saw. The promise leaves that
    out, so only the forward pass of such a program is compared.
    """
    line = re.sub(r"([\w.]+)\.data = ([^;]+)", r"\1.data = \2; torch.autograd.graph.increment_version(\1)", line)
    return re.sub(r"\.data\b(?! = )", ".detach()", survivable(line))


def survivable(line):
    """torch itself crashes at a hook on an ordinary view whose base was written to, unless its `grad_fn` is read."""
    guarded = r'hasattr(\1, "to_local") or \1.grad_fn; \1.register_hook'
    return line if "weight" in line else re.sub(r"(\w+)\.register_hook", guarded, line)


def generate(rng, is_typed=False, is_random=False):
    shape = rng.choice(SHAPES)
    names = scope(new_net(shape), graph(shape, is_typed).clone)
    expressions = templates.EXPRESSIONS + templates.TYPED * 3 * is_typed + templates.RANDOM * 3 * is_random
    lines, length = [], rng.randint(3, 12)
    for _ in range(12 * length):
        pool, is_expression = variables(names), rng.random() < 0.62
        with suppress(Exception):
            line = _filled(rng.choice(expressions if is_expression else templates.STATEMENTS), pool, shape, rng)
            if is_expression:
                own = [name for name in pool if name[0] == "v"]
                line = f"{rng.choice(own[-2:]) if own and rng.random() < 0.2 else f'v{len(lines)}'} = {line}"
            if not line.startswith(("with", "del")) and rng.random() < 0.08 and not _is_scripted(line, shape):
                line = f"with torch.no_grad(): {line}"
            exec(counted(line), names)
            lines.append(line)
        if len(lines) == length:
            break
    return Program(shape, lines)


def _is_scripted(line, shape):
    """Once torch has optimised a script, it ignores `no_grad`. So the result would depend on earlier programs."""
    return not compiled(shape[2], torch.device("cpu")).keys().isdisjoint(re.findall(r"(\w+)\(", line))


def _filled(template, pool, shape, rng):
    n, _, f = shape
    chosen = {}

    def rows():
        return pool[chosen["A"]]

    def edges():
        return pool[chosen.get("E", "e")].size(1)

    def are_ids(t, size):
        return t.dtype == torch.long and t.numel() and t.min() >= 0 and t.max() < size

    fits = {
        "A": torch.is_floating_point,
        "B": lambda t: t.is_floating_point() and t.shape == rows().shape,
        "E": lambda t: t.ndim == 2 and len(t) == 2 and are_ids(t, n),
        "G": lambda t: t.requires_grad,
        "H": lambda t: t.is_floating_point() and t.shape == (n, f),
        "I": lambda t: t.ndim == 1 and are_ids(t, len(rows())),
        "J": lambda t: t.dtype == torch.long,
        "K": lambda t: t.dtype == torch.bool,
        "R": lambda t: t.dtype == torch.bool and t.shape == rows().shape[:1],
        "T": lambda t: t.is_floating_point() and t.shape == (edges(), f),
        "U": lambda t: t.is_floating_point() and t.shape == pool["u"].shape,
        "W": lambda t: t.is_floating_point() and t.shape == (edges(),) and bool((t > 0.01).all()),
    }
    fields = {field for _, field, *_ in string.Formatter().parse(template) if field}
    for field in sorted(fields, key=lambda field: (field not in "AE", field)):
        if field[0] == "k":
            chosen[field] = rng.randint(0, 3) + 2 * len(field[1:])
            continue
        if field in "Mm":
            chosen[field] = _message(rng, 3) if field == "m" else f"own[{rng.randrange(7)}]"
            continue
        test = fits.get(field[0], lambda _: True)
        names = [name for name, tensor in pool.items() if test(tensor) and (field != "v" or name[0] == "v")]
        chosen[field] = rng.choices(names, [1.7**age for age in range(len(names))])[0]
    return template.format(**chosen)


def _message(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice("ijjt")
    return re.sub("@", lambda _: _message(rng, depth - 1), rng.choice(templates.MESSAGES))


def _array(value):
    if not isinstance(value, torch.Tensor):
        return type(value).__name__, np.array(value, dtype=float)
    value = value.detach()
    return str(value.dtype), np.array(value.tolist(), dtype=float).reshape(value.shape)


def _is_view_without_grad(tensor):
    """Made under `no_grad`, it passes no gradient on. Yet torch says that it, and all that comes of it, needs one."""
    try:
        return tensor._base is not None and tensor._base.requires_grad and tensor.grad_fn is None
    except RuntimeError:
        return True


def _gives_odd_gradients(line, names):
    """torch derives a view's gradient from its place in memory, which new `.data` makes meaningless. And the promise
    leaves out a view that is older than its base's `requires_grad_()`.
    """
    tensors = variables(names)
    if (target := re.search(r"(\w+)\.data = ", line)) and target[1] in tensors and tensors[target[1]]._is_view():
        return True
    base = (flagged := re.search(r"(\w+)\.requires_grad_\(\)", line)) and tensors.get(flagged[1])
    return base is not None and not base.requires_grad and any(t._base is base for t in tensors.values())


def execute(names, lines, backward, is_plain=False, after_line=lambda: None):
    """By name: each variable at the end, the gradients of a random sum of them, and the module's state.

    An exception ends them, and is under "error".
    """
    results, line, net, has_odd_flags = {}, None, names["net"], False
    try:
        for line in lines:
            if is_plain and backward and _gives_odd_gradients(line, names):
                return {"error": ("Only the forward pass is compared.", "<backward>", [])}
            has_odd_flags |= is_plain and "requires_grad_" in line and _gives_odd_gradients(line, names)
            exec(counted(line) if is_plain else survivable(line), names)
            after_line()
            has_odd_flags |= is_plain and any(map(_is_view_without_grad, variables(names).values()))
        line, tensors = "<reading>", dict(reversed(variables(names).items()))
        results |= {ODD_FLAGS: None} if has_odd_flags else {}
        flagged = {name: t for name, t in tensors.items() if not (has_odd_flags or (is_plain and t._base is not None))}
        results |= {name: _array(tensor) for name, tensor in tensors.items()}
        results |= {f"{name}.requires_grad": _array(tensor.requires_grad) for name, tensor in flagged.items()}
        if backward:
            line, generator = "<backward>", torch.Generator().manual_seed(2)
            weights = [torch.randn(t.shape, generator=generator).to(t.device) for t in tensors.values()]
            if terms := [(t * w).sum() for t, w in zip(tensors.values(), weights, strict=True) if t.requires_grad]:
                sum(terms).backward()
            for name, t in [*flagged.items(), *net.named_parameters()]:
                if t.requires_grad and (t.is_leaf or t.retains_grad):
                    results[f"{name}.grad"] = _array(torch.zeros(t.shape, dtype=t.dtype) if t.grad is None else t.grad)
        results |= {name: _array(value) for name, value in [("emb.weight", net.emb.weight), *net.bn.named_buffers()]}
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "scalegnn" in f.filename]
        places = [f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames[-3:]]
        results["error"] = f"{type(error).__name__}: {str(error)[:300]}", line, places
    return results
