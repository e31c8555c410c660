"""What the product asks of a device, on the CPU, on the simulated device, and on a stand-in for CUDA's module."""

import importlib.util
import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch.torch_version import TorchVersion

from lightning_scalegnn.comm import process_groups
from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.comm.hosts import Hosts
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.strategy import refusals
from lightning_scalegnn.strategy.launch import environments, rendezvous
from lightning_scalegnn.utils import device as devices
from support import ranks, simulated_ranks

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)
WITH_NCCL = "cpu:gloo,cuda:nccl"


@pytest.fixture
def two_gpus(monkeypatch):
    generators = torch.Generator(), torch.Generator()
    card = SimpleNamespace(total_memory=123, uuid="GPU-7", name="A card")
    monkeypatch.setattr(torch.cuda, "init", lambda: monkeypatch.setattr(torch.cuda, "default_generators", generators))
    monkeypatch.setattr(torch.cuda, "get_device_properties", {GPU: card}.get)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("SCALEGNN_MEMORY", raising=False)
    return generators


def assert_has_only_the_hosts(name):
    device, tensor = torch.device(name), torch.ones(3)
    with devices.using(device):
        assert devices.pinned(tensor, device) is tensor
    assert devices.own_memory(device) is None
    assert Hosts.survey(Group("world"), device).memory == Hosts.survey(Group("world"), CPU).memory
    assert Generators(device).state().keys() == {"python", "numpy", "torch"}
    assert environments.device_of(3, [device]) == device


def test_the_cpu_has_the_hosts_memory_and_generators():
    assert_has_only_the_hosts("cpu")


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_a_device_without_memory_or_generator_has_the_hosts():
    simulated_ranks.run(1, assert_has_only_the_hosts, "sim:0")


def test_a_gpu_reports_its_memory_and_name(two_gpus):
    assert (devices.own_memory(GPU), devices.identity(GPU), devices.model_name(GPU)) == (123, "GPU-7", "A card")
    assert Hosts.survey(Group("world"), GPU).memory == 123


def test_a_checkpoint_holds_this_gpus_generator_as_cuda(two_gpus):
    first, second = (generator.get_state() for generator in two_gpus)
    generators = Generators(GPU)
    with generators.borrowed(5):
        assert two_gpus[1].initial_seed() == 5
        assert torch.equal(two_gpus[0].get_state(), first)
    assert torch.equal(generators.state()["cuda"], second)


def test_more_ranks_than_stated_gpus_are_refused(two_gpus):
    with pytest.raises(ValueError, match="Set `devices`"):
        environments.device_of(1, [GPU])


def test_a_stream_is_left_even_after_an_error(monkeypatch):
    calls, stream = [], SimpleNamespace(device=GPU)

    @contextmanager
    def device_index(index):
        calls.append(index)
        yield

    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    monkeypatch.setattr(torch.accelerator, "current_stream", {GPU: "earlier"}.get)
    monkeypatch.setattr(torch.accelerator, "set_stream", calls.append)
    with pytest.raises(KeyError), devices.on_stream(stream):
        raise KeyError
    assert calls == [GPU.index, stream, "earlier"]


@pytest.mark.parametrize("device", [torch.device("mps", 0), torch.device("xla", 0), torch.device("meta"), 0], ids=str)
def test_devices_that_cannot_work_are_refused_by_name(device):
    with pytest.raises(ValueError, match=f'not on {device}. Pass `accelerator="cpu"`'):
        refusals.check_device(device, None)


@pytest.mark.parametrize("backend", ["nccl", "mpi"])
def test_a_back_end_refuses_a_device_that_it_cannot_send_from(backend):
    refusals.check_device(GPU, backend)
    with pytest.raises(ValueError, match="cannot send from xpu:0"):
        refusals.check_device(torch.device("xpu", 0), backend)


def join(device, backend, **variables):
    """The call that makes the process group, and the environment at that moment."""
    environment, seen = SimpleNamespace(world_size=lambda: 2, global_rank=lambda: 0), {}
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.multiple(rendezvous, _meeting_place=mock.DEFAULT, atexit=mock.DEFAULT),
        mock.patch.multiple(dist, is_initialized=lambda: False, get_world_size=lambda: 2, get_rank=lambda: 0),
        mock.patch.object(dist, "get_backend"),
        mock.patch.object(dist, "init_process_group", side_effect=lambda *_, **__: seen.update(os.environ)) as start,
    ):
        rendezvous.join_process_group(environment, device, backend, None, is_one_host=True)
    return start.call_args, seen


@pytest.mark.parametrize(
    ("device", "backend", "expected"),
    [(CPU, None, "gloo"), (GPU, None, WITH_NCCL), (GPU, "nccl", WITH_NCCL), (GPU, "gloo", "gloo")],
)
def test_the_back_end_follows_the_device(device, backend, expected):
    call, _ = join(device, backend)
    assert call.args == (expected,)


@pytest.mark.parametrize(
    ("device", "given", "expected"), [(GPU, {}, "1"), (GPU, {"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, "0"), (CPU, {}, None)]
)
def test_nccl_keeps_the_order_of_launches_unless_the_user_says_otherwise(device, given, expected):
    _, variables = join(device, None, **given)
    assert variables.get("NCCL_LAUNCH_ORDER_IMPLICIT") == expected


@pytest.mark.parametrize(
    ("version", "backend", "expected"),
    [("2.15.0+cu130", WITH_NCCL, GPU), ("2.15.0", "gloo", None), ("2.14.1", WITH_NCCL, None)],
)
def test_the_new_nccl_back_end_is_told_its_device(monkeypatch, version, backend, expected):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    call, _ = join(GPU, backend.rpartition(":")[2])
    assert call.kwargs["device_id"] == expected

    monkeypatch.setattr(process_groups, "_groups", {})
    monkeypatch.setattr(process_groups, "JOURNAL", mock.Mock())
    new_group = mock.Mock(side_effect=lambda team, *_, **__: SimpleNamespace(group_name=str(team)))
    monkeypatch.setattr(torch, "zeros", mock.Mock())
    with mock.patch.multiple(dist, new_group=new_group, get_rank=lambda: 1, all_reduce=mock.DEFAULT):
        assert process_groups.process_group(np.array([[0, 1], [2, 3]]), backend, None, GPU).group_name == "[0, 1]"
    assert [call.kwargs["device_id"] for call in new_group.call_args_list] == [expected] * 2


@pytest.mark.parametrize(
    ("methods", "first", "last"),
    [(["_group_start", "_group_end"], "_group_start", "_group_end"), ([], "_start_coalescing", "_end_coalescing")],
    ids=["the old back end", "that of torch 2.15"],
)
def test_nccls_communicators_are_aborted_together(monkeypatch, methods, first, last):
    handle = mock.Mock()
    backend = SimpleNamespace(**{name: getattr(handle, name) for name in methods})
    handle._get_backend = lambda device: backend
    monkeypatch.setattr(process_groups, "_groups", {"one": handle, "another": handle})
    monkeypatch.setattr(process_groups, "_aborted", set())
    monkeypatch.setattr(dist, "get_backend", lambda handle: WITH_NCCL)
    process_groups.abort_device_work(GPU)
    assert [name for name, _, _ in handle.mock_calls] == [first, "abort", "abort", last]


@pytest.mark.parametrize(("left_behind", "expected"), [("nccl", WITH_NCCL), ("gloo", "gloo")])
@mock.patch.dict(os.environ)
def test_a_group_that_ddp_left_behind_gets_gloo_beside_it(left_behind, expected):
    environment = SimpleNamespace(world_size=lambda: 2, global_rank=lambda: 0)
    answers = {"is_initialized": True, "get_world_size": 2, "get_rank": 0, "get_backend": left_behind}
    with mock.patch.multiple(dist, **{name: mock.Mock(return_value=value) for name, value in answers.items()}):
        assert rendezvous.join_process_group(environment, GPU, None, None, is_one_host=True) == expected


def test_a_device_that_gloo_cannot_carry_is_refused_when_the_ranks_meet():
    def meet():
        failure = RuntimeError("unsupported device type")
        with mock.patch.object(dist, "all_reduce", side_effect=failure), pytest.raises(ValueError, match="devices=1"):
            rendezvous.join_process_group(TorchElasticEnvironment(), torch.device("meta"), None, None, True)

    ranks.run(2, meet)
