"""Trains over TCP between network namespaces, on links that are plain, delayed, slow or cut.

A job that ends well must have the bits of the same job over shared memory, and its bytes must show in
the links' counters. After a cut, every rank must end within the timeout and name the rank and host
that it lost, and each checkpoint must be whole. tools/hosts.py says what the machine needs.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator, Sequence

from tools import hosts, network_job
from tools.hosts import Hosts

LINKS = {"plain": (0, None), "delayed": (5, None), "slow": (0, 50), "delayed-and-slow": (5, 50)}
CUTS = [f"{how}-{moment}" for how in ("drop", "down") for moment in network_job.MOMENTS]
CASES = [*LINKS, "outage", *CUTS]
SLACK_SECONDS = 10  # Beyond the timeout, to report the failure and exit.
_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Job:
    directory: Path  # A new one.
    ranks: int
    mode: str = "sync"
    timeout: float = _PATIENCE_SECONDS
    python: Sequence[str] = (sys.executable,)

    def __post_init__(self) -> None:
        self.directory.mkdir()

    def command(self, moment: str = "never") -> list[str]:
        own = [self.directory, moment, self.mode, self.timeout]
        return [*self.python, "-m", "tools.network_job", *map(str, own)]

    def of_each_rank(self, suffix: str) -> list[str]:
        return [(self.directory / f"{rank}.{suffix}").read_text() for rank in range(self.ranks)]

    def expect(self, condition: object, failure: str) -> None:
        if not condition:
            logs = sorted(self.directory.glob("*.log"))
            tails = (f"\n--- {log.name}\n{log.read_text(errors='replace')[-2000:]}" for log in logs)
            raise AssertionError(failure + "".join(tails))

    def wait_until(self, is_over: Callable[[], object], failure: str, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not is_over():
            self.expect(time.monotonic() < end, failure)
            time.sleep(0.005)

    def running(self) -> list[int]:
        """The process ids of the ranks that have not ended."""
        found: list[int] = []
        for path in self.directory.glob("*.pid"):
            with path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    found.extend(map(int, file.read().split()))
        return found

    @contextlib.contextmanager
    def launched(self, command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
        with (self.directory / "launcher.log").open("w") as log:
            launcher = subprocess.Popen(
                command,
                cwd=Path(__file__).parents[1],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield launcher
        finally:
            for process in self.running():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):  # Its helpers too, if they are cut off.
                os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()

    def run(self, command: Sequence[str]) -> dict[int, bytes]:
        with self.launched(command) as launcher:
            self.expect(launcher.wait(_PATIENCE_SECONDS) == 0, "The job failed.")
        return network_job.saved(self.directory)

    def expect_checkpoints(self, expected: dict[int, bytes], count: int) -> None:
        """The relaxed modes' bits depend on timing, so there the checkpoints need only open."""
        saved = network_job.saved(self.directory)
        self.expect(len(saved) == count, f"There are checkpoints of the steps {list(saved)}.")
        is_same = all(contents == expected[step] for step, contents in saved.items())
        self.expect(is_same or self.mode != "sync", "The bits are not those of shared memory.")

    def cut(self, network: Hosts, moment: str, how: Callable[[int], None]) -> None:
        """Cuts off the last host, once every rank has come to that moment."""
        last = self.ranks - 1

        def are_ready() -> bool:
            return len(list(self.directory.glob("*.ready"))) == self.ranks

        self.wait_until(are_ready, "The job did not get as far as the cut.", _PATIENCE_SECONDS)
        if moment == "exchange":  # The link is slow, so rows are then on their way.
            midway = network.counted_bytes(last)[0] + 100_000
            self.wait_until(lambda: network.counted_bytes(last)[0] > midway, "No rows came.", 60)
        how(last)
        (self.directory / "cut").touch()


def check_link(job: Job, expected: dict[int, bytes], delay_ms: float, megabits: int | None) -> str:
    with Hosts(job.ranks, delay_ms, megabits) as network:
        job.run(network.launch(job.command()))
        counted = [network.counted_bytes(host)[0] for host in range(job.ranks)]
    job.expect_checkpoints(expected, 2)
    sent = list(map(int, job.of_each_rank("sent")))
    job.expect(all(map(int.__ge__, counted, sent)), f"The links counted {counted} of {sent} bytes.")
    return f"the ranks sent {sum(sent):,} bytes, and their links counted {sum(counted):,}"


def check_outage(job: Job, expected: dict[int, bytes]) -> str:
    seconds = job.timeout / 3
    with Hosts(job.ranks, megabits=20) as network:
        command = network.launch(job.command("exchange"))
        with job.launched(command) as launcher:
            job.cut(network, "exchange", network.drop)
            time.sleep(seconds)
            network.mend(job.ranks - 1)
            job.expect(launcher.wait(_PATIENCE_SECONDS) == 0, "The job failed.")
    job.expect_checkpoints(expected, 2)
    return f"the job went on after {seconds:.1f} s"


def check_cut(job: Job, expected: dict[int, bytes], how: str, moment: str) -> str:
    with Hosts(job.ranks, megabits=20 if moment == "exchange" else None) as network:
        with job.launched(network.launch(job.command(moment))) as launcher:
            job.cut(network, moment, network.drop if how == "drop" else network.take_down)
            start = time.monotonic()
            limit = max(job.timeout, 10 * (moment == "finalize")) + SLACK_SECONDS
            job.wait_until(lambda: not job.running(), "A rank hangs.", limit)
            seconds = time.monotonic() - start
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(2)
            status = launcher.poll()
            # MPI cannot be asked to abort once it is shutting down.
            job.expect(
                status or (status is None and moment == "finalize"), f"mpiexec gave {status}."
            )
    last, logs = job.ranks - 1, job.of_each_rank("log")
    for rank, log in enumerate(logs):
        lost = 0 if rank == last else last
        job.expect(re.search(rf"\b{lost} \(host{lost}\)", log), f"Rank {rank} names no peer.")
    job.expect_checkpoints(expected, 2 if moment in ("exit", "finalize") else 1)
    said = next(line for line in logs[0].splitlines() if f"(host{last})" in line)
    ending = "still waits" if status is None else f"gave {status}"
    return f"every rank ended in {seconds:.1f} s, and mpiexec {ending}\n    {said}"


def check(case: str, job: Job, expected: dict[int, bytes]) -> str:
    """Raises AssertionError, or says what happened."""
    if case in LINKS:
        return check_link(job, expected, *LINKS[case])
    if case == "outage":
        return check_outage(job, expected)
    return check_cut(job, expected, *case.split("-"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=range(2, 17), default=2, metavar="N")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--mode", choices=("sync", "half_async", "async", "geo"), default="sync")
    parser.add_argument("--timeout", type=float, default=6, help="init's peer_timeout_seconds")
    flags = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with Hosts(1):  # Says what is missing, before any work.
        pass
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        local = Job(Path(folder, "shared-memory"), flags.ranks, flags.mode)
        expected = local.run([hosts.mpiexec(), "-n", str(flags.ranks), *local.command()])
        for case in dict.fromkeys(flags.cases):
            job = Job(Path(folder, case), flags.ranks, flags.mode, flags.timeout)
            try:
                print(f"{case}: {check(case, job, expected)}", flush=True)
            except AssertionError as failure:
                failures += 1
                print(f"{case}: FAILED. {failure}", flush=True)
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()
