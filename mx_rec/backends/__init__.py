"""What differs between a CPU and an accelerator. See docs/accelerators.md."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Callable

from mx_rec import environment
from mx_rec.backends import npu
from mx_rec.backends.ascend import AscendBackend
from mx_rec.backends.base import Backend, StagingOptions
from mx_rec.backends.cpu import CpuBackend
from mx_rec.backends.gpu import GpuBackend
from mx_rec.compat import devices
from mx_rec.config import arguments
from mx_rec.config.settings import Settings
from mx_rec.log import info_once


def choose(settings: Settings, has_peers: bool, get_device_id: Callable[[], int]) -> Backend:
    """A new backend for one graph. `get_device_id` is called only for a card, or to pick a GPU."""
    name, device = settings.backend, settings.device
    static_shapes = environment.flag("MXREC_STATIC_SHAPES") or not settings.use_dynamic
    if device is not None and name in ("cpu", "ascend"):
        hint = "ASCEND_DEVICE_ID chooses the card" if name == "ascend" else "Use backend='gpu'"
        raise ValueError(f"init's device has no meaning with backend={name!r}. {hint}.")
    if device is None and name in ("auto", "gpu") and os.environ.get("MXREC_DEVICE"):
        device = arguments.device("MXREC_DEVICE", os.environ["MXREC_DEVICE"])
    if name == "auto":
        name = "gpu" if device is not None else _best_available()

    shared_memory = settings.use_shm_swap
    if shared_memory is None:
        shared_memory = environment.flag("USE_SHM_SWAP")

    if name == "cpu":
        if static_shapes:
            info_once(
                "use_dynamic=False has no effect on the CPU backend: its kernels take any shape, so "
                "nothing is padded and send_count is no limit."
            )
        if settings.swap == "staged" or shared_memory:
            info_once(
                "swap='staged' and use_shm_swap have no effect on the CPU backend: its cache is in "
                "host RAM, so no record has to cross to a device."
            )
        return CpuBackend(settings.preallocate)  # An accelerator's cache is always taken whole.
    options = StagingOptions(settings.swap, shared_memory, settings.peer_timeout_seconds)
    if name == "ascend":
        npu.enable()
        return AscendBackend(static_shapes, replace(options, device_id=get_device_id()))
    return GpuBackend(device or _own_gpu(get_device_id()), static_shapes, has_peers, options)


def _best_available() -> str:
    if npu.installed() is not None:
        return "ascend"
    return "gpu" if devices.visible_gpus() else "cpu"


def _own_gpu(device_id: int) -> str:
    count = devices.visible_gpus()
    if count == 0:
        raise RuntimeError(
            "init's backend is 'gpu', and TensorFlow sees no GPU. Check CUDA_VISIBLE_DEVICES and "
            "the CUDA libraries, or use backend='auto'."
        )
    return f"/device:GPU:{device_id % count}"
