"""Ends a process before the static destructors of tensorflow-io, one of which would abort it."""

from __future__ import annotations

import ctypes
import itertools
import sys

_RTLD_DL_LINKMAP = 2
_DT_FINI_ARRAY, _DT_FINI_ARRAYSZ = 26, 28
_Words = ctypes.POINTER(ctypes.c_size_t)


class _LinkMap(ctypes.Structure):
    _fields_ = (("base", ctypes.c_size_t), ("name", ctypes.c_char_p), ("dynamic", _Words))


def skip_static_destructors() -> None:
    """Call it from `atexit`. It takes effect once Python has ended."""
    libc = ctypes.CDLL(None)
    libc.fflush(None)
    libc.on_exit(libc._exit, None)
    # MPICH tells its launcher from an exit handler that a rank has ended well. Without that, the
    # launcher kills the ranks that are slower to exit, and fails the job.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None:
        for finalizer in _finalizers_of_library_with(ctypes.CDLL(mpi.__file__).MPI_Finalize):
            libc.on_exit(ctypes.c_void_p(finalizer), None)


def _finalizers_of_library_with(function: object) -> list[int]:
    """What the loader calls, last first, to unload the library. That runs its exit handlers too."""
    symbol, library = (ctypes.c_void_p * 4)(), ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dladdr1(function, symbol, ctypes.byref(library), _RTLD_DL_LINKMAP)
    base, words = library.contents.base, library.contents.dynamic
    pairs = ((words[i], words[i + 1]) for i in itertools.count(0, 2))
    entries = dict(itertools.takewhile(lambda pair: pair[0] != 0, pairs))
    count = entries.get(_DT_FINI_ARRAYSZ, 0) // ctypes.sizeof(ctypes.c_size_t)
    return list(ctypes.cast(base + entries.get(_DT_FINI_ARRAY, 0), _Words)[:count])
