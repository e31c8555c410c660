"""Finds a user's code that splits the data by process, as in `files[global_rank::world_size]`.

The ranks of a replica all take the first one's batches, so the others' files would never be read. Such code may run
in a loader's workers, where nothing can watch it, so it is looked for in the source.
"""

import ast
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from lightning_scalegnn.utils.callsite import Callsite, is_users
from lightning_scalegnn.utils.source import function_at, last_name, names_in

_RANKS = {"global_rank", "local_rank", "get_rank", "RANK", "LOCAL_RANK", "SLURM_PROCID"}
_SIZES = {"world_size", "num_devices", "get_world_size", "WORLD_SIZE", "SLURM_NTASKS"}
_REPORTING = {"print", "debug", "info", "warn", "warning", "rank_zero_info"}
_HOOKS = ("setup", "train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


def find(loader: object, owners: Iterable[object]) -> Callsite | None:
    """The first function that makes this loader's batches, and asks for both its rank and the number of ranks.

    Args:
        owners: The objects whose hooks may have made the loader.
    """
    parts = [loader, *(getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler"))]
    functions = [member for part in parts for base in type(part).__mro__ for member in vars(base).values()]
    for owner in owners:
        functions += [getattr(type(owner), hook, None) for hook in _HOOKS]
        functions += [helper for hook in _HOOKS for helper in _methods_called(type(owner), hook)]
    for function in filter(_is_users_function, functions):
        helpers = filter(_is_users_function, map(function.__globals__.get, names_in(function.__code__)))
        names = {name for called in (function, *helpers) for name in _names_that_may_split(called.__code__)}
        if names & _RANKS and names & _SIZES:
            return Callsite(function.__code__.co_filename, function.__code__.co_firstlineno)
    return None


def refusal(site: Callsite, replica_size: int) -> ValueError:
    return ValueError(
        f"The function at {site} splits the data by rank, and the ranks have loaded different batches. But "
        f"{replica_size} ranks share each batch here, so some of the data would never be used. Split by replica: "
        "`trainer.strategy.distributed_sampler_kwargs` has its `rank` and `num_replicas`."
    )


def _methods_called(owner: type, hook: str) -> list[object]:
    method = getattr(owner, hook, None)
    return (
        [getattr(owner, name, None) for name in names_in(method.__code__)] if isinstance(method, FunctionType) else []
    )


def _is_users_function(value: object) -> bool:
    return isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__", ""))


def _names_that_may_split(code: CodeType) -> Iterator[str]:
    function = function_at(Callsite(code.co_filename, code.co_firstlineno))
    return names_in(code) if function is None else _names_under(function)


def _names_under(node: ast.AST) -> Iterator[str]:
    """Apart from those that are only printed, made into a seed, or compared with 0."""
    if isinstance(node, ast.Call) and (last_name(node.func) in _REPORTING or "seed" in last_name(node.func)):
        return
    if isinstance(node, ast.Compare) and last_name(node.left) in _RANKS and ast.unparse(node.comparators[0]) == "0":
        return
    yield node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else last_name(node)
    for child in ast.iter_child_nodes(node):
        yield from _names_under(child)
