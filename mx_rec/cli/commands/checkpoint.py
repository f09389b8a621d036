"""`mx-rec checkpoint`: info, verify, diff, edit, export and import."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import Any, Callable

from mx_rec.cli import edit, reports
from mx_rec.saver import output, reading
from mx_rec.saver.checkpoint import CheckpointError, open_checkpoint
from mx_rec.saver.errors import OtherFormatError
from mx_rec.saver.records import slot_labels

_CHECKPOINT = (
    "a prefix such as model.ckpt-100, a model directory (its latest), a SavedModel or Keras's file"
)


def register(subparsers: Any) -> None:
    summary = "inspect, check, compare, edit, export and import checkpoints"
    parser = subparsers.add_parser("checkpoint", help=summary, description=summary)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", dest="action", required=True)

    def action(name: str, run: Callable[..., int], text: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=text, description=text)
        added.set_defaults(run=run)
        reports.add_json_option(added)
        return added

    info = action("info", _info, "list the tables")
    verify = action("verify", _verify, "read every file, and exit with 1 if one is damaged")
    diff = action("diff", _diff, "count what changed, and exit with 1 if anything did")
    change = action("edit", edit.run, edit.SUMMARY)
    export = action("export", _export, "write the tables as plain arrays")
    load = action("import", _import, "make a checkpoint from NumPy's, Parquet's or Rec SDK's files")
    for one in (info, verify, change, export):
        one.add_argument("checkpoint", metavar="CHECKPOINT", help=_CHECKPOINT)
    edit.add_options(change)
    diff.add_argument("old", metavar="OLD", help=_CHECKPOINT)
    diff.add_argument("new", metavar="NEW", help="another")
    load.add_argument(
        "source",
        metavar="SOURCE",
        help="a directory of tables, a Parquet file, or a Rec SDK checkpoint's prefix",
    )
    for one in (export, load):
        one.add_argument("out", metavar="OUT", help="the directory to create")
        reports.add_overwrite_option(one)
    for one in (diff, export, load):
        one.add_argument(
            "--table", action="append", default=[], metavar="NAME", help="only this one; repeatable"
        )
    export.add_argument("--format", choices=["numpy", "parquet", "rec-sdk"], default="numpy")
    export.add_argument(
        "--since",
        metavar="EARLIER",
        help="only what has changed since this checkpoint, for a server",
    )
    export.add_argument(
        "--training-state", action="store_true", help="also optimizer slots, counts and stamps"
    )
    load.add_argument("--dense", metavar="CHECKPOINT", help="copy its ordinary variables as well")
    load.add_argument(
        "--ssd-data-path",
        action="append",
        default=[],
        metavar="DIRECTORY",
        help="where Rec SDK kept rows on SSD, if not in the working directory; repeatable",
    )


def _info(arguments: argparse.Namespace) -> int:
    from mx_rec.saver.bundle import DenseVariables

    checkpoint = open_checkpoint(arguments.checkpoint)
    dense = DenseVariables(checkpoint.prefix)
    step = dense.global_step()
    tables: dict[str, dict[str, Any]] = {
        name: {
            "keys": table.size,
            "dim": table.dim,
            "value_dtype": table.value_dtype,
            "bytes": sum(table.files.values()),
            "shards": table.shards,
            "increments": table.increments,
            "has_history": table.has_history,
            "slots": list(table.slots),
            "row_wise_slots": list(table.row_wise_slots),
            "counters": dict(table.counters),
            "key_type": table.key_type,
            "keep_strings": table.keep_strings,
            "state": dict(table.state),
            "seed": table.seed,
            "clock": table.clock,
            "format_version": table.version,
            "files": dict(table.files),
        }
        for name, table in checkpoint.tables.items()
    }
    rows = [
        [
            *(name, t["keys"], t["dim"], t["value_dtype"], reports.size_of(t["bytes"])),
            *(t["shards"], t["increments"], "yes" if t["has_history"] else "no"),
            _slots(checkpoint.tables[name]),
        ]
        for name, t in tables.items()
    ]
    header = ["table", "keys", "dim", "dtype", "size", "shards", "increments", "history", "slots"]
    at_step = "" if step is None else f", at step {step:,}"
    title = f"{checkpoint.source}{at_step}. Dense variables: {len(dense.names)}."
    result = {"global_step": step, "dense_variables": dense.names, "tables": tables}
    lines = [title, *(reports.grid(header, rows) or ["It has no tables."])]
    reports.show(arguments, {"prefix": checkpoint.source, **result}, lines)
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    from mx_rec.saver import keras_files
    from mx_rec.saver.bundle import DenseVariables

    problems, whole = [], []
    try:
        checkpoint = open_checkpoint(arguments.checkpoint)
        prefix, tables = checkpoint.prefix, checkpoint.tables
    except OtherFormatError:
        raise
    except CheckpointError as error:
        # A path that leads to no checkpoint is a mistake, and not damage.
        is_keras = keras_files.is_one(reading.local(arguments.checkpoint))
        prefix, tables = "" if is_keras else reading.prefix_of(arguments.checkpoint), {}
        problems.append(str(error))
    for name, table in tables.items():
        try:
            with output.progress(True, name, sum(table.files.values()), "B") as advance:
                table.verify(advance)
            whole.append(name)
        except CheckpointError as error:
            problems.append(str(error))
    try:
        if prefix:
            DenseVariables(prefix).verify()
    except CheckpointError as error:
        problems.append(str(error))
    problems = list(dict.fromkeys(problems))
    prefix = reading.source_of(prefix) or arguments.checkpoint
    result = {"prefix": prefix, "ok": not problems, "whole_tables": whole, "problems": problems}
    verdict = f"{prefix} is {'damaged' if problems else 'whole'}."
    reports.show(arguments, result, [*(f"{name}: whole" for name in whole), *problems, verdict])
    return reports.FOUND_A_PROBLEM if problems else 0


def _diff(arguments: argparse.Namespace) -> int:
    from mx_rec.saver.comparing import compare

    old, new = open_checkpoint(arguments.old), open_checkpoint(arguments.new)
    found = compare(old, new, tables=arguments.table, progress=True)
    rows = [
        [name, t.added, t.removed, t.changed, t.slots_changed, t.max_abs_change, "; ".join(t.other)]
        for name, t in found.tables.items()
    ]
    header = ["table", "added", "removed", "changed", "slots changed", "max change", "other"]
    lines = [*reports.grid(header, rows), *(f"{name}: {how}" for name, how in found.dense.items())]
    result = {"old": old.source, "new": new.source, "same": not found.differs, **asdict(found)}
    reports.show(arguments, result, lines if found.differs else ["No differences."])
    return reports.FOUND_A_PROBLEM if found.differs else 0


def _export(arguments: argparse.Namespace) -> int:
    from mx_rec.saver.exporting import export_tables
    from mx_rec.saver.importing import LAYOUTS

    since = None if arguments.since is None else open_checkpoint(arguments.since)
    done = export_tables(
        open_checkpoint(arguments.checkpoint),
        arguments.out,
        LAYOUTS[arguments.format],
        tables=arguments.table,
        since=since,
        with_state=arguments.training_state,
        overwrite=arguments.overwrite,
        progress=True,
    )
    if since is None:
        lines = _listed(done.tables)
    else:
        rows = [[name, table.keys, table.evicted] for name, table in done.tables.items()]
        lines = reports.grid(["table", "new or changed", "evicted"], rows)
        lines.append(f"Dense variables that changed: {done.dense_variables}.")
    lines.append(f"Wrote {arguments.out}")
    reports.show(arguments, {"out": arguments.out, **asdict(done)}, lines)
    return 0


def _import(arguments: argparse.Namespace) -> int:
    from mx_rec.saver.importing import import_tables

    done = import_tables(
        arguments.source,
        arguments.out,
        tables=arguments.table,
        dense=arguments.dense,
        ssd_data_path=arguments.ssd_data_path,
        overwrite=arguments.overwrite,
        progress=True,
    )
    last = f"Wrote {done.prefix}. Dense variables: {done.dense_variables}."
    reports.show(arguments, asdict(done), [*_listed(done.tables), last])
    return 0


def _listed(tables: dict[str, Any]) -> list[str]:
    rows = [[name, t.keys, t.dim, t.value_dtype, _slots(t)] for name, t in tables.items()]
    return reports.grid(["table", "keys", "dim", "dtype", "slots"], rows)


def _slots(table: Any) -> str:
    return ", ".join(slot_labels(table.slots, table.row_wise_slots)) or "none"
