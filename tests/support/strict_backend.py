"""Makes the simulated device's collectives behave as NCCL's do, where Gloo is lenient.

- All device work of a rank runs through one queue, whatever its group. Ranks that launch in different orders are stuck.
- Tags are ignored, and so is a peer's death. Only an abort ends a collective that cannot finish.
- A result holds poison until it is waited for, and an input may not change before then.
- Waiting for the device, and destroying a group, drain the queue.
- Only the training thread may launch, and only dtypes that NCCL has.
"""

import threading
from datetime import timedelta
from functools import reduce
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from support import simulated_device
from support.simulated_device import COUNTS, GLOO, host_view

# `patience`: the seconds after which a wait raises, where NCCL would go on waiting.
OPTIONS = SimpleNamespace(patience=120.0, ignores_abort=False)
_TAG = 0x5157 << 1
_REFUSED = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_REDUCTIONS = {"SUM": torch.add, "MAX": torch.maximum, "MIN": torch.minimum}
_queue, _aborted = [], set()


class Stuck(BaseException):
    """Not an `Exception`, so that the product cannot take it for a back end's error."""


class _Work:
    """`sends` and `receives` are `(peer, tensor)`. `finish` gets the arrivals, and `outputs` are what it writes."""

    def __init__(self, group, kind, sends, receives, outputs, finish):
        tensors = [tensor for _, tensor in (*sends, *receives)]
        assert threading.current_thread() is threading.main_thread(), "A thread launched a device collective."
        assert all(tensor.is_contiguous() and tensor.dtype not in _REFUSED for tensor in tensors), "NCCL refuses this."
        if group in _aborted:
            raise dist.DistBackendError("The communicator was aborted.")
        COUNTS["device collectives"] += 1
        COUNTS[kind] += 1
        self.group, self._kind, self._finish = group, kind, finish
        self._sends = [(peer, tensor.clone()) for peer, tensor in sends]
        self._arrivals = [(peer, torch.empty_like(tensor)) for peer, tensor in receives]
        for output in outputs:
            _bytes(output).fill_(255)
        self._inputs = [(tensor, tensor.clone()) for _, tensor in sends]
        self.done, self._has_arrived = threading.Event(), False
        _queue[:] = [work for work in _queue if not work.done.is_set()]
        threading.Thread(target=self._run, args=(list(_queue),), daemon=True).start()
        _queue.append(self)

    def _run(self, earlier):
        for work in earlier:
            work.done.wait()
        try:
            headers = [(peer, torch.zeros(2, dtype=torch.long)) for peer, _ in self._arrivals]
            self._exchange([(peer, self._header(tensor)) for peer, tensor in self._sends], headers)
            pairs = zip(headers, self._arrivals, strict=True)
            if all(torch.equal(header, self._header(tensor)) for (_, header), (_, tensor) in pairs):
                self._exchange(self._sends, self._arrivals)
                self._has_arrived = True
                self.done.set()
        except RuntimeError:
            pass

    def _header(self, tensor):
        return torch.tensor([sum(self._kind.encode()), tensor.nbytes])

    def _exchange(self, sends, receives):
        works = [GLOO["recv"](self.group, [_bytes(tensor)], peer, _TAG) for peer, tensor in receives if tensor.numel()]
        works += [GLOO["send"](self.group, [_bytes(tensor)], peer, _TAG) for peer, tensor in sends if tensor.numel()]
        for work in works:
            work.wait(timedelta(hours=1))

    def drain(self):
        if not self.done.wait(OPTIONS.patience):
            raise Stuck(f"The device's {self._kind} cannot finish.")

    def wait(self, timeout=None):
        self.drain()
        if self._has_arrived:
            self._has_arrived = False
            assert all(torch.equal(_bytes(now), _bytes(then)) for now, then in self._inputs), "An input has changed."
            self._finish([tensor for _, tensor in self._arrivals])
        return True


def _bytes(tensor):
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def drain():
    for work in list(_queue):
        work.drain()


def _among_all(group, kind, parts, output, combine):
    """Rank r gets `parts[r]` of each rank, and stores `combine` of them."""
    peers, own = [peer for peer in range(group.size()) if peer != group.rank()], parts[group.rank()].clone()

    def finish(arrivals):
        output.copy_(combine([*arrivals[: group.rank()], own, *arrivals[group.rank() :]]).view_as(output))

    return _Work(group, kind, [(p, parts[p]) for p in peers], [(p, own) for p in peers], [output], finish)


def _reduction(options):
    return lambda parts: reduce(_REDUCTIONS[options.reduceOp.op.name], parts)


def _allreduce(group, tensors, options):
    [tensor] = map(host_view, tensors)
    return _among_all(group, "all-reduce", [tensor] * group.size(), tensor, _reduction(options))


def _broadcast(group, tensors, options):
    [tensor] = map(host_view, tensors)
    return _among_all(group, "broadcast", [tensor] * group.size(), tensor, lambda parts: parts[options.rootRank])


def _all_gather(group, output, tensor, _):
    return _among_all(group, "all-gather", [host_view(tensor)] * group.size(), host_view(output), torch.cat)


def _reduce_scatter(group, output, tensor, options):
    parts = host_view(tensor).view(group.size(), -1).unbind()
    return _among_all(group, "reduce-scatter", parts, host_view(output), _reduction(options))


def _batch_isend_irecv(operations, _plain=dist.batch_isend_irecv):
    if operations[0].tensor.is_cpu:
        return _plain(operations)
    sends, receives = (
        [(each.group_peer, host_view(each.tensor)) for each in operations if each.op is direction]
        for direction in (dist.isend, dist.irecv)
    )
    outputs = [tensor for _, tensor in receives]
    finish = lambda arrivals: [output.copy_(new) for output, new in zip(outputs, arrivals, strict=True)]  # noqa: E731
    return [_Work(operations[0].group, "exchange", sends, receives, outputs, finish)]


def _replace(name, on_device):
    on_host = getattr(ProcessGroup, name)

    def collective(group, *args, **kwargs):
        if all(leaf.is_cpu for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)):
            return on_host(group, *args, **kwargs)
        assert on_device is not None, f"The strict back end has no `{name}`."
        return on_device(group, *args, **kwargs)

    setattr(ProcessGroup, name, collective)


def _abort(group):
    if not OPTIONS.ignores_abort:
        _aborted.add(group)
        for work in list(_queue):
            if work.group is group:
                work.done.set()


def _draining(function):
    return lambda *args, **kwargs: (drain(), function(*args, **kwargs))[1]


def _count(what, amount=1, _plain=simulated_device._count):
    if what == "waits" and threading.current_thread() is threading.main_thread():
        drain()
    _plain(what, amount)


def _synchronize(device=None):
    _count("waits")
    simulated_device.RUNTIME.synchronize()


_ON_DEVICE = {"allreduce": _allreduce, "broadcast": _broadcast}
_ON_DEVICE |= dict.fromkeys(("all_gather_single", "_allgather_base"), _all_gather)
_ON_DEVICE |= dict.fromkeys(("reduce_scatter_single", "_reduce_scatter_base"), _reduce_scatter)
for _name in GLOO:
    _replace(_name, _ON_DEVICE.get(_name))
ProcessGroup.abort, dist.batch_isend_irecv, simulated_device._count = _abort, _batch_isend_irecv, _count
dist.destroy_process_group = _draining(dist.destroy_process_group)
torch.sim.synchronize = _synchronize
