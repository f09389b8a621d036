"""Writes a release's fixtures into the working directory, with that release installed.

    python -m tests.released.make && mpiexec -n 2 python -m tests.released.make

Use TensorFlow 1.15, whose files every later one opens. A release's fixtures are never made again.
"""

import importlib
import json
import os
import pkgutil
import re
from pathlib import Path

import tensorflow.compat.v1 as tf

import mx_rec
import rec_sdk_common
from mx_rec import distributed
from mx_rec.cli import main as cli
from mx_rec.monitor import DumpHook
from mx_rec.native.library import library
from mx_rec.util import get_rank_id, get_rank_size
from mx_rec.util.initialize import init
from tests.released import model, surface

INTERNAL = ("mx_rec.compat", "mx_rec.native", "mx_rec.cli")
# What the manual offers beyond the modules' `__all__`.
DOCUMENTED = {
    "mx_rec.core.asc.feature_spec": "FeatureSpec",
    "mx_rec.core.asc.manager": "start_asc_pipeline",
    "mx_rec.core.feature_process": "EvictHook",
    "mx_rec.core.table": "Table.table_name Table.dim Table.size Table.capacity Table.stats",
    "mx_rec.saver.exporting": "export_tables",
    "mx_rec.saver.importing": "import_tables",
    "mx_rec.util.ops": "HostPipelineOps",
}


def public_paths():
    paths = {f"{module}:{name}" for module, names in DOCUMENTED.items() for name in names.split()}
    constants = importlib.import_module("mx_rec.constants.constants")
    paths.update(
        f"{constants.__name__}:{n}" for n in dir(constants) if n[0].isupper() and n != "Any"
    )
    for package in (mx_rec, rec_sdk_common):
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for name in [package.__name__, *(module.name for module in found)]:
            if not name.startswith(INTERNAL):
                offered = getattr(importlib.import_module(name), "__all__", ())
                paths.update(f"{name}:{each}" for each in offered)
    return sorted(paths)


def write_surface():
    ops = re.findall(
        rb"MxRec[A-Za-z]+", Path(mx_rec.__path__[0], "native/libmxrec_ops.so").read_bytes()
    )
    names = sorted({name.decode() for name in ops if hasattr(library, name.decode())})
    described = {
        "calls": surface.calls(public_paths()),
        "commands": surface.flags(cli._parser()),
        "ops": {name: surface.op_signature(name) for name in names},
    }
    for kind, entries in described.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        Path(f"{kind}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def train(directory, save_at, **session_arguments):
    init(incremental_saves=5)
    with tf.Graph().as_default():
        trainer = model.Trainer()
        hooks = [DumpHook("dump", [1, 2], {"loss": trainer.loss}, {"items": [1, 2]})]
        with trainer.session(hooks=hooks[: get_rank_size() == 1], **session_arguments) as session:
            for step in range(1, max(save_at) + 1):
                session.run(trainer.step)
                if step in save_at and get_rank_id() == 0:
                    path = f"{directory}/model"
                    trainer.saver.save(session.raw_session(), path, step, write_meta_graph=False)
                distributed.barrier()


def export():
    with tf.Graph().as_default(), tf.Session() as session:
        ids = tf.placeholder(tf.int64, [None])
        outputs = model.reads(model.tables(), ids)
        tf.train.Saver().restore(session, "run/model-6")
        tf.saved_model.simple_save(session, "export", {"ids": ids}, outputs)


def main():
    if get_rank_size() > 1:
        return train("two_ranks", [3])
    train("run", [3, 6], dump_graph=True)
    os.rename("export_graph", "graph")
    export()
    for layout in ("numpy", "rec-sdk"):
        command = ["checkpoint", "export", "run", layout, "--format", layout, "--training-state"]
        assert cli.main(command) == 0
    write_surface()


if __name__ == "__main__":
    main()
