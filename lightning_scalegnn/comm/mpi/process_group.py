"""A process group on an MPI communicator. Every collective is non-blocking, for any dtype, length and device."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_scalegnn.comm.mpi import library
from lightning_scalegnn.comm.mpi.progress import LOCK, Work

NAME = "scalegnn_mpi"  # torch keeps "mpi" for a back end that its wheels lack.
DEVICE_TYPES = ["cpu", "cuda"]
MESSAGE_BYTES = 1 << 30  # MPI counts in 32 bits.
_OPERATIONS = {"SUM": "SUM", "AVG": "SUM", "PRODUCT": "PROD", "MIN": "MIN", "MAX": "MAX"}
_OPERATIONS |= {name: name for name in ("BAND", "BOR", "BXOR")}
_TYPES = {torch.float32: "FLOAT", torch.float64: "DOUBLE", torch.int32: "INT32_T", torch.int64: "INT64_T"}

Parcels = Sequence[tuple[int, Tensor]]  # each with its peer
Reducing = dist.AllreduceOptions | dist.ReduceOptions | dist.ReduceScatterOptions | None


def start(timeout: timedelta | None) -> None:
    """Make it the default group. MPI knows the ranks, so no address is needed, and the store stays in this process."""
    world = library.load().COMM_WORLD
    if not hasattr(dist.Backend, NAME.upper()):
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICE_TYPES)
    dist.init_process_group(NAME, store=dist.HashStore(), rank=world.rank, world_size=world.size, timeout=timeout)


def _create(options: Any, _: object) -> "MpiGroup":
    world = library.load().COMM_WORLD
    with LOCK:
        members = world.group.Incl(options.global_ranks_in_group or range(world.size))
        return MpiGroup(world.Create_group(members), options.timeout, options.group_id)


class _Buffers:
    """What one collective hands to MPI, and the copies that bring its results home."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []
        self._results: list[Callable[[], object]] = []

    def of(self, tensor: Tensor, read: bool, written: bool, summed_as: torch.dtype | None = None) -> list[object]:
        """The tensor's bytes, in as many messages as they need."""
        # Libraries that take GPU buffers still do not reduce them without blocking.
        is_staged = not tensor.is_cpu and (summed_as is not None or not library.takes_gpu_buffers())
        tensor = buffer = tensor.detach()
        if is_staged or not tensor.is_contiguous() or summed_as not in (None, tensor.dtype):
            device = "cpu" if is_staged else tensor.device
            buffer = torch.empty(tensor.shape, dtype=summed_as or tensor.dtype, device=device, pin_memory=is_staged)
            if read:
                buffer.copy_(tensor)
            if written:
                self._results.append(lambda: tensor.copy_(buffer))
        if buffer.is_cuda:
            torch.cuda.current_stream(buffer.device).synchronize()  # MPI knows nothing of streams.
        self._held.append(buffer)
        at, starts = library.load().buffer.fromaddress, range(0, buffer.nbytes, MESSAGE_BYTES)
        return [at(buffer.data_ptr() + start, min(MESSAGE_BYTES, buffer.nbytes - start)) for start in starts]

    def then(self, step: Callable[[], object]) -> None:
        self._results.append(step)

    @torch.inference_mode()  # A result may be an inference tensor.
    def finish(self) -> None:
        for step in self._results:
            step()


class MpiGroup(dist.ProcessGroup):
    def __init__(self, communicator: Any, timeout: timedelta | None, name: str) -> None:
        super().__init__(communicator.rank, communicator.size)  # type: ignore[call-arg]
        self._mpi, self._communicator, self._timeout, self._name = library.load(), communicator, timeout, name
        self._own_tag = self._mpi.COMM_WORLD.Get_attr(self._mpi.TAG_UB)  # for collectives; messages get lower ones

    def getBackendName(self) -> str:
        return NAME

    @property
    def group_name(self) -> Any:
        return self._name

    def _get_backend(self, device: torch.device) -> Any:
        """From torch 2.14, `batch_isend_irecv` asks this whether it can coalesce messages, which it cannot."""
        return self

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._exchange([(peer, tensor) for tensor in tensors], [], tag % self._own_tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._exchange([], [(peer, tensor) for tensor in tensors], tag % self._own_tag)

    def barrier(self, opts: object = None) -> Work:
        with LOCK:
            return Work([self._communicator.Ibarrier()], lambda: None, self._timeout)

    def broadcast(self, tensors: list[Tensor], opts: dist.BroadcastOptions) -> Work:  # type: ignore[override]
        buffers, is_root = _Buffers(), opts.rootRank == self.rank()
        messages = [message for tensor in tensors for message in buffers.of(tensor, is_root, not is_root)]
        with LOCK:
            requests = [self._communicator.Ibcast([message, self._mpi.BYTE], opts.rootRank) for message in messages]
            return Work(requests, buffers.finish, self._timeout)

    def allreduce(self, tensors: list[Tensor], opts: Reducing = None) -> Work:  # type: ignore[override]
        return self._reduce(tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: dist.ReduceOptions) -> Work:  # type: ignore[override]
        return self.allreduce(tensors if opts.rootRank == self.rank() else [t.clone() for t in tensors], opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Reducing = None) -> Work:  # type: ignore[override]
        [output], parts = outputs, [part.clone() for part in inputs[0]]
        return self._reduce(parts, opts, lambda: output.copy_(parts[self.rank()].view_as(output)))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Reducing = None) -> Work:
        return self.reduce_scatter([output], [self._runs(input.reshape(-1), [])], opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None) -> Work:  # type: ignore[override]
        return self.alltoall(outputs[0], inputs * self.size())

    def all_gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        return self.allgather([self._runs(output.view(-1), [])], [input])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: dist.GatherOptions) -> Work:  # type: ignore[override]
        places = [*enumerate(outputs[0])] if opts.rootRank == self.rank() else []
        return self._exchange([(opts.rootRank, inputs[0])], places, self._own_tag)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: dist.ScatterOptions) -> Work:  # type: ignore[override]
        parts = [*enumerate(inputs[0])] if opts.rootRank == self.rank() else []
        return self._exchange(parts, [(opts.rootRank, outputs[0])], self._own_tag)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None) -> Work:
        return self._exchange([*enumerate(inputs)], [*enumerate(outputs)], self._own_tag)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], opts: object = None
    ) -> Work:
        return self.alltoall(self._runs(output, received), self._runs(input, sent))

    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single  # type: ignore[assignment]

    def _runs(self, tensor: Tensor, counts: Sequence[int]) -> list[Tensor]:
        return list(tensor.split(list(counts)) if counts else tensor.tensor_split(self.size()))

    def _exchange(self, sends: Parcels, receives: Parcels, tag: int) -> Work:
        buffers, communicator = _Buffers(), self._communicator
        calls = [(communicator.Irecv, m, peer) for peer, tensor in receives for m in buffers.of(tensor, False, True)]
        calls += [(communicator.Isend, m, peer) for peer, tensor in sends for m in buffers.of(tensor, True, False)]
        with LOCK:
            requests = [call([message, self._mpi.BYTE], peer, tag) for call, message, peer in calls]
            return Work(requests, buffers.finish, self._timeout)

    def _reduce(self, tensors: list[Tensor], opts: Reducing, then: Callable[[], object] = lambda: None) -> Work:
        """MPI has no 16-bit floats, so those are summed in 32 bits, and rounded once."""
        name = "SUM" if opts is None else opts.reduceOp.op.name  # type: ignore[attr-defined]
        buffers, calls = _Buffers(), []
        if name not in _OPERATIONS:
            raise ValueError(f"The MPI back end cannot reduce by {name}. Use one of {list(_OPERATIONS)}.")
        for tensor in tensors:
            dtype = torch.promote_types(tensor.dtype, torch.float32 if tensor.is_floating_point() else torch.int32)
            calls += [[message, getattr(self._mpi, _TYPES[dtype])] for message in buffers.of(tensor, True, True, dtype)]
        if name == "AVG":
            buffers.then(lambda: [tensor.div_(self.size()) for tensor in tensors])
        buffers.then(then)
        with LOCK:
            operation = getattr(self._mpi, _OPERATIONS[name])
            requests = [self._communicator.Iallreduce(self._mpi.IN_PLACE, call, operation) for call in calls]
            return Work(requests, buffers.finish, self._timeout)
