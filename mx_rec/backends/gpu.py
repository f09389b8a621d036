"""A GPU, or any other device on which TensorFlow runs each op by itself."""

from __future__ import annotations

from mx_rec.backends.accelerator import AcceleratorBackend
from mx_rec.backends.base import Fetched, TableShard
from mx_rec.backends.device_cache import DeviceCache
from mx_rec.compat import tf


class GpuBackend(AcceleratorBackend):
    name = "gpu"

    def __init__(self, device: str, static_shapes: bool, has_peers: bool) -> None:
        super().__init__(device, static_shapes, has_spare_row=static_shapes)
        # A rank answers its peers from a thread that has no session to reach the device with.
        self._mirrored = has_peers

    def _on(self, cache: TableShard) -> DeviceCache:
        return DeviceCache(self, cache, self.static_shapes, self._mirrored)

    def read(self, cache: TableShard, keys: tf.Tensor, most_keys: int | None = None) -> Fetched:
        return self._on(cache).read(keys, self._size(cache, most_keys))

    def show_to_host(self, cache: TableShard) -> tf.Operation:
        return self._on(cache).copy_to_host()

    def evict(self, cache: TableShard) -> tf.Tensor:
        return self._on(cache).evict()
