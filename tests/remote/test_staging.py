"""Files that are opened at one moment keep their own bytes. TensorFlow 1.15's S3 client mixes them."""

import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mx_rec.compat import tf
from mx_rec.files import remote, staging
from tests.checkpoint.helpers import Job
from tests.remote.conftest import IS_TENSORFLOW_1
from tests.support import forks, s3

pytestmark = pytest.mark.releases
only_on_1_15 = pytest.mark.skipif(not IS_TENSORFLOW_1, reason="other clients name each file apart")

WRITER = """
import sys
from mx_rec.files import remote
print(flush=True)
for path in sys.stdin:
    writer = remote.Writer(path.strip())
    writer.write(path.strip().encode() * 1000)
    writer.close()
    print(flush=True)
"""


def content_of(path):
    """More than a stream holds back."""
    return str(path).encode() * 1000


def mixed(paths):
    return [path.name for path in paths if path.read_bytes() != content_of(path)]


def test_threads(bucket):
    paths, together = [bucket / f"{number:02}" for number in range(16)], threading.Barrier(4)

    def write(path):
        together.wait()
        writer = remote.Writer(str(path))
        writer.write(content_of(path))
        together.wait()
        writer.close()

    with ThreadPoolExecutor(together.parties) as pool:
        list(pool.map(write, paths))
    assert mixed(paths) == []


@only_on_1_15
def test_processes(bucket):
    command, paths = [*forks.python(), "-c", WRITER], [bucket / f"{n:02}" for n in range(24)]
    with subprocess.Popen(command, 0, stdin=-1, stdout=-1) as one:
        with subprocess.Popen(command, 0, stdin=-1, stdout=-1) as other:
            for pair in zip(paths[::2], paths[1::2]):
                assert one.stdout.readline() and other.stdout.readline()
                for process, path in zip((one, other), pair):
                    process.stdin.write(f"{path}\n".encode())
            assert one.stdout.readline() and other.stdout.readline()
    assert mixed(paths) == []


@only_on_1_15
def test_a_directory_is_made_once_and_removed(store, bucket):
    directory = bucket / "outer" / "inner"
    directory.mkdir()
    assert directory.is_dir() and directory.parent.is_dir() and not list(directory.iterdir())
    with store.failing(s3.WRITES):
        directory.mkdir(exist_ok=True)
    directory.rmdir()
    assert not directory.exists()


def opened_by_tensorflow(path, data):
    file = tf.io.gfile.GFile(str(path), "wb")
    file.write(data)
    return file


def test_a_file_that_tensorflow_has_just_opened_is_left_whole(bucket):
    paths = [bucket / f"{number}" for number in range(8)]
    for path in paths:
        file = opened_by_tensorflow(path, content_of(path))
        remote.Writer(f"{path}-ours")
        file.close()
    assert mixed(paths) == []


@only_on_1_15
def test_a_file_that_tensorflow_opens_just_after_ours_is_kept_apart(bucket):
    def open_both(path):
        ours = opened_by_tensorflow(path, b"")
        theirs.setdefault(path, opened_by_tensorflow(f"{path}-theirs", b""))
        return ours

    paths, theirs = [bucket / f"{number}" for number in range(8)], {}
    for path in paths:
        ours = staging.opened_alone(str(path), lambda path=path: open_both(path))
        ours.write(content_of(path))
        theirs[path].write(content_of(f"{path}-theirs"))
        ours.close()
        theirs[path].close()
    assert mixed([*paths, *(bucket / f"{path.name}-theirs" for path in paths)]) == []


@only_on_1_15
def test_a_sharded_saver_writes_one_file_after_another(store, bucket):
    job = Job(saver={"sharded": True})
    store.take_log()
    job.save(bucket / "model")
    sent = " ".join(request for request, size in store.take_log() if size)
    assert re.findall(r"\.rows|part-\d+", sent)[0] == ".rows"
    parts = re.findall(r"part-\d+", sent)
    assert len(set(parts)) == 2 and parts[0] == parts[1] != parts[2] == parts[3]
