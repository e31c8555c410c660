import contextlib
import os

import pytest

from support import thresholds

thresholds.lower_if_asked()

from benchmarks import hosts  # noqa: E402
from support.jobs import Job  # noqa: E402

# Tests run more ranks than there are cores. Under this policy, which every rank inherits, a rank that wakes does not
# preempt the one that woke it, and small collectives take a fraction of the time.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session", autouse=True)
def warm():
    import support.warm  # noqa: F401  Not at the top, where the process that only hands out tests would pay too.


@pytest.fixture
def job(tmp_path):
    yield (job := Job(tmp_path))
    job.end()


@pytest.fixture
def pair():
    try:
        with hosts.two_hosts() as made:
            yield made
    except hosts.Unavailable as error:
        pytest.skip(str(error))
