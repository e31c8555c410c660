import pytest

from benchmarks import hosts
from support.jobs import Job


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
