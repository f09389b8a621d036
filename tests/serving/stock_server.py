"""Runs SavedModels in a process that never imports mx_rec: `python stock_server.py JOBS.json`.

Each job names a model, its tags and signature, and .npz files for the inputs and the results.
"""

import json
import sys

import numpy as np
import tensorflow

tf = tensorflow.compat.v1


def run_in_session(directory, tags, key, inputs):
    with tf.Graph().as_default(), tf.Session() as session:
        signature = tf.saved_model.loader.load(session, tags, str(directory)).signature_def[key]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        return session.run({name: info.name for name, info in signature.outputs.items()}, feeds)


def run_eagerly(directory, tags, key, inputs):
    model = tensorflow.saved_model.load(directory, tags)
    results = model.signatures[key](**{name: tf.constant(value) for name, value in inputs.items()})
    return {name: value.numpy() for name, value in results.items()}


def main():
    loaders = {"session": run_in_session}
    if tf.executing_eagerly():
        loaders["eager"] = run_eagerly
    with open(sys.argv[1]) as file:
        for job in json.load(file):
            inputs = dict(np.load(job["inputs"]))
            for name, run in loaders.items():
                results = run(job["model"], job["tags"], job["signature"], inputs)
                np.savez(f"{job['results']}-{name}.npz", **results)
    assert not [name for name in sys.modules if name.startswith(("mx_rec", "mxrec"))]


if __name__ == "__main__":
    main()
