"""Runs tests that know nothing of backends on the accelerator path."""

import copy

from tensorflow.python.client.session import BaseSession

from mx_rec import backends
from mx_rec.compat import tf

SECOND_CPU = "CPU:1"


def with_second_cpu(config=None):
    """A copy of `config` with two CPU devices. An op cannot leave the one that it was placed on."""
    config = tf.ConfigProto() if config is None else copy.deepcopy(config)
    config.device_count["CPU"] = max(2, config.device_count["CPU"])
    config.allow_soft_placement = False
    return config


def use_everywhere(patch, device, static_shapes):
    """Makes the default backend the accelerator's, here and in child processes."""
    patch.setenv("MXREC_STATIC_SHAPES", str(int(static_shapes)))
    if device != SECOND_CPU:
        patch.setenv("MXREC_DEVICE", device)
        return
    # A child's sessions have one CPU device, so there the same ops all run on that one.
    patch.setenv("MXREC_DEVICE", "CPU:0")
    choose, create_session = backends.choose, BaseSession.__init__

    def on_second_cpu(name, static_shapes, device=None, **job):
        device = device or (SECOND_CPU if name == "auto" else None)
        return choose(name, static_shapes, device, **job)

    def with_two_cpus(self, target="", graph=None, config=None):
        create_session(self, target, graph, with_second_cpu(config))

    patch.setattr(backends, "choose", on_second_cpu)
    patch.setattr(BaseSession, "__init__", with_two_cpus)


def keep_tables_off_gpu(patch):
    """Makes "auto" pass over a GPU in this process, so that only the dense model runs on it."""
    best = backends._best_available
    patch.setattr(backends, "_best_available", lambda: "cpu" if best() == "gpu" else best())
