"""Statistics, a profiler, dumps, and a guard against silent faults. See docs/monitoring.md."""

import importlib
from typing import TYPE_CHECKING, Any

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

_MODULES = {
    "DumpHook": "dump",
    "FaultEvent": "events",
    "Profile": "profile",
    "ProfilerHook": "profiler",
    "SilentFaultError": "faults",
    "SilentFaultHook": "faults",
    "StatisticsHook": "statistics",
}


def __getattr__(name: str) -> Any:
    # On first use, so that comparing dumps needs no TensorFlow.
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list:
    return sorted({*globals(), *__all__})
