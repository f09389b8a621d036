"""Runs Python programs in forks of a server that has imported TensorFlow, and nothing of mx_rec.

`python()` is a command to use in place of the interpreter, under mpiexec too. It lends the fork its
arguments, environment, directory, streams and namespaces, and ends as the fork does. If it is killed,
so is the fork. A test of how a process starts must use the interpreter itself.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.reduction import recvfds, sendfds

# Neighbouring ranks fork from different servers. So their strings hash differently, as in a real job.
SERVERS = 2
_MODE = "MXREC_REC_SDK_MODE"
_SWITCHES = {"MXREC_EMULATE", _MODE}


@functools.lru_cache(maxsize=None)
def _folder_of_servers():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    # The first caller may have a mode switched on, which every later fork would then have too.
    plain = {name: value for name, value in os.environ.items() if name not in _SWITCHES}
    for number in range(SERVERS):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/{number}")
            listener.listen()
            server = subprocess.Popen(
                [sys.executable, __file__, "--serve", str(listener.fileno())],
                pass_fds=[listener.fileno()],
                env=plain,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
            )
        atexit.register(server.communicate)
    return folder


def python():
    """It takes a script, `-m MODULE` or `-c TEXT`, and then the program's arguments."""
    return [sys.executable, "-I", "-S", __file__, _folder_of_servers()]


def in_rec_sdk_mode():
    """Stands for `mx-rec run`, but the mode starts with TensorFlow already imported."""
    return ["env", f"{_MODE}=1", *python()]


def _ask_for_fork(folder, *words):
    rank = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
    files = [0, 1, 2] + ([int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else [])
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(f"{folder}/{rank % SERVERS}")
        sendfds(server, files)
        request = [files, os.getpid(), os.getcwd(), dict(os.environ), words]
        server.sendall(json.dumps(request).encode() + b"\n")
        status = int(server.recv(16))
    if os.WIFSIGNALED(status):
        if os.WTERMSIG(status) != signal.SIGKILL:
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    sys.exit(os.WEXITSTATUS(status))


def _serve(listener):
    """Exits when its input ends. Returns only in a fork, with what the client has asked for."""
    clients = {}  # By the id of each one's fork.
    while True:
        watched = [sys.stdin, listener, *clients.values()]
        ready, _, _ = select.select(watched, [], [], 0.02 if clients else None)
        for fork, client in list(clients.items()):
            is_abandoned = client in ready or sys.stdin in ready
            if is_abandoned:
                os.killpg(fork, signal.SIGKILL)
            has_ended, status = os.waitpid(fork, 0 if is_abandoned else os.WNOHANG)
            if has_ended:
                with clients.pop(fork), contextlib.suppress(OSError):
                    client.sendall(b"%d" % status)
        if sys.stdin in ready:
            os._exit(0)
        if listener in ready:
            _import_tensorflow()
            client, _ = listener.accept()
            with contextlib.suppress(OSError, EOFError, ValueError):  # The client may be dead.
                files = recvfds(client, 4)
                request = json.loads(client.makefile("rb").readline())
                fork = os.fork()
                if fork == 0:
                    for connection in (listener, client, *clients.values()):
                        connection.close()
                    return (files, *request)
                os.setpgid(fork, fork)  # So that its own children can be ended with it.
                clients[fork] = client
                for file in files:
                    os.close(file)


def _import_tensorflow():
    gc.disable()
    import tensorflow  # noqa: F401

    gc.freeze()  # Or each fork would walk, and so copy, all that the import has made.
    gc.enable()


def _join_namespaces(client):
    """Those that tools/hosts.py makes for a rank."""
    import ctypes

    for kind in ("net", "uts", "mnt"):
        theirs = f"/proc/{client}/ns/{kind}"
        if os.path.exists(theirs) and os.readlink(theirs) != os.readlink(f"/proc/self/ns/{kind}"):
            with open(theirs) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, theirs


def _become(files, numbers, client, directory, environment, words):
    for file, number in zip(files, numbers):
        if file != number:
            os.dup2(file, number)
            os.close(file)
    # The old objects know the server's files, which may be of another kind.
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", 1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    _join_namespaces(client)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()
    is_script = words[0] not in ("-m", "-c")
    home = os.path.dirname(os.path.abspath(words[0])) if is_script else directory
    sys.path[:0] = [home, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    if environment.keys() & _SWITCHES:
        from mx_rec import runner

        runner.activate()  # In place of the sitecustomize, which a fork does not run.
    sys.argv = words if is_script else [words[0], *words[2:]]
    if environment.get(_MODE) == "1":
        import mx_rec  # noqa: F401
    if is_script:
        runpy.run_path(words[0], run_name="__main__")
    elif words[0] == "-m":
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        exec(words[1], {"__name__": "__main__"})


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        del sys.path[0]
        _become(*_serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        _ask_for_fork(*sys.argv[1:])
