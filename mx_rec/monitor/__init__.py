"""Statistics, a profiler, dumps, and a guard against silent faults. See docs/monitoring.md."""

from typing import TYPE_CHECKING

from mx_rec import lazy

if TYPE_CHECKING:
    from mx_rec.monitor.dump import DumpHook
    from mx_rec.monitor.events import FaultEvent
    from mx_rec.monitor.faults import SilentFaultError, SilentFaultHook
    from mx_rec.monitor.profile import Profile
    from mx_rec.monitor.profiler import ProfilerHook
    from mx_rec.monitor.statistics import StatisticsHook

__all__ = [
    "DumpHook",
    "FaultEvent",
    "Profile",
    "ProfilerHook",
    "SilentFaultError",
    "SilentFaultHook",
    "StatisticsHook",
]

_HOMES = {
    "DumpHook": "dump",
    "FaultEvent": "events",
    "Profile": "profile",
    "ProfilerHook": "profiler",
    "SilentFaultError": "faults",
    "SilentFaultHook": "faults",
    "StatisticsHook": "statistics",
}

# Comparing dumps needs no TensorFlow.
__getattr__ = lazy.getter(__name__, _HOMES)


def __dir__() -> list:
    return sorted({*globals(), *__all__})
