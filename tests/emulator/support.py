from mx_rec import emulator
from mx_rec.compat import devices, tf


def config(grappler=False, **parameters):
    """Mixed mode. Grappler is off, so that the graph which a test builds is the one that is cut."""
    result = tf.ConfigProto()
    options = result.graph_options.rewrite_options
    options.disable_meta_optimizer = not grappler
    options.remapping = options.OFF
    entry = options.custom_optimizers.add(name="NpuOptimizer").parameter_map
    for name, value in {"mix_compile_mode": True, **parameters}.items():
        setattr(entry[name], {bool: "b", int: "i", bytes: "s"}[type(value)], value)
    return result


def session(**parameters):
    return tf.Session(config=config(**parameters))


def host():
    return devices.flagged("_without_npu_compile", lambda op: False)


def via_host(tensor, name="on_host"):
    with host():
        return tf.negative(tensor, name=name)


def ref_variable(value, name="v"):
    return tf.Variable(value, name=name, use_resource=False)


def recorded(session, fetches, feed=None):
    with emulator.recording() as runs:
        values = session.run(fetches, feed)
    (run,) = runs
    return values, run


def after(op, tensor):
    with tf.control_dependencies([op]), host():
        return tf.identity(tensor)


def turn(mutex, tensor, before=()):
    with host(), tf.control_dependencies(before):
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=mutex))
    result = tf.square(after(lock, tensor))
    with host(), tf.control_dependencies([result]):
        return tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
