"""Statistics, a profiler, dumps, and a guard against silent faults. See docs/monitoring.md."""

from mx_rec import lazy

_HOMES = {
    "DumpHook": "dump",
    "FaultEvent": "faults",
    "Profile": "profile",
    "ProfilerHook": "profiler",
    "SilentFaultError": "faults",
    "SilentFaultHook": "faults",
    "StatisticsHook": "statistics",
}
__all__ = list(_HOMES)
__getattr__ = lazy.getter(__name__, _HOMES)  # Comparing dumps needs no TensorFlow.


def __dir__() -> list:
    return sorted({*globals(), *__all__})
