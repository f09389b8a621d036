"""Ranks that talk over TCP. `python -m tools.network_test` has many more cases."""

import pytest

from mx_rec.compat import tf
from mx_rec.util.initialize import init
from tests.distributed import jobs
from tests.support import forks
from tools import hosts, network_test


def job_in(directory, **arguments):
    return network_test.Job(directory / "job", 2, python=forks.python(), **arguments)


@pytest.fixture(scope="module")
def over_shared_memory(mpi, tmp_path_factory):
    job = job_in(tmp_path_factory.mktemp("shared_memory"))
    return job.run([*jobs.launcher(), "-n", "2", *job.command()])


def test_tcp_on_loopback_gives_the_same_bits(over_shared_memory, tmp_path, monkeypatch):
    only_loopback = {
        "MPIR_CVAR_CH4_NETMOD": "ofi",  # The UCX in MPICH's wheel cannot connect on loopback.
        "FI_TCP_IFACE": "lo",
        "OMPI_MCA_btl_tcp_if_include": "lo",
    }
    for name, value in {**hosts.OVER_TCP, **only_loopback}.items():
        monkeypatch.setenv(name, value)
    job, before = job_in(tmp_path), hosts.counted_bytes("lo")[0]
    assert job.run([*jobs.launcher(), "-n", "2", *job.command()]) == over_shared_memory
    sent = sum(map(int, job.of_each_rank("sent")))
    assert hosts.counted_bytes("lo")[0] - before > sent > 5e6


@pytest.mark.parametrize("case", ["slow", "drop-exchange"])
def test_between_network_namespaces(over_shared_memory, tmp_path, case):
    obstacle = hosts.obstacle()
    if obstacle is not None:
        pytest.skip(obstacle)
    timeout = 60 if case == "slow" else 2
    network_test.check(case, job_in(tmp_path, timeout=timeout), over_shared_memory)


@pytest.mark.parametrize(
    "dtype, cause",
    [(tf.float16, "small gradients vanish"), (tf.int8, "bfloat16"), (None, "bfloat16")],
)
def test_an_exchange_dtype_is_float32_or_bfloat16(dtype, cause):
    with pytest.raises((TypeError, ValueError), match=f"exchange_dtype.*{cause}"):
        init(exchange_dtype=dtype)
