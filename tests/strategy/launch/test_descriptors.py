"""The open files that a job needs."""

import resource
from unittest import mock

import pytest

from lightning_scalegnn.strategy.launch import descriptors
from support.jobs import SCRIPTS
from support.marks import long


@pytest.mark.parametrize("grid", ["2 1 1", *long("2 2 1", "2 1 2 2", "2 2 2")])
def test_real_ranks_need_no_more_than_the_formula(job, grid):
    assert job.start_warm(*grid.split(), script=SCRIPTS / "descriptors.py").exit_code() == 0, job.output()
    size, opened = job.result("opened")
    assert size < opened <= descriptors.needed(size, size)


@pytest.mark.parametrize(("limits", "raised"), [((1024, 1 << 20), True), ((1 << 19, 1 << 20), False)])
def test_a_low_soft_limit_is_raised(limits, raised):
    with mock.patch.multiple(resource, getrlimit=lambda _: limits, setrlimit=mock.DEFAULT) as mocks:
        descriptors.make_room(2048, 8)
    wanted = descriptors.needed(2048, 8)
    assert [call.args[1][0] > wanted for call in mocks["setrlimit"].call_args_list] == [True] * raised


def test_a_low_hard_limit_is_refused_with_the_fix():
    limited = mock.patch.object(resource, "getrlimit", lambda _: (1024, 1024))
    with limited, pytest.raises(OSError, match=r"200 ranks needs .* hard limit is 1,024.*`ulimit -n \d+`"):
        descriptors.make_room(200, 8)


def test_a_second_run_does_not_count_the_jobs_own_files_again():
    def advice():
        with (
            mock.patch.object(resource, "getrlimit", lambda _: (64, 64)),
            pytest.raises(OSError, match="ulimit") as error,
        ):
            descriptors.make_room(2, 2)
        return str(error.value)

    first = advice()
    with open(__file__):
        assert advice() == first
