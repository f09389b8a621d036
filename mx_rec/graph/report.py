"""What a rewrite did, as plain data. It holds names only, and needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import json
import typing
from collections import Counter
from dataclasses import dataclass
from typing import Any, Optional, Tuple

from mx_rec.config.conversion import ConversionReport, VariableReport

FORMAT = "mx_rec.rewrite_report"
VERSION = 1

Names = Tuple[str, ...]


@dataclass(frozen=True)
class Stay:
    """An op before a lookup that stays in the step."""

    op: str
    type: str
    reason: str  # A phrase that follows the op's name: "reads a variable".
    cause: str  # The op that the reason starts at. It is `op` itself, or one before it.


@dataclass(frozen=True)
class Edge:
    """An input that was moved from one tensor to another. A control input has index -1."""

    consumer: str
    index: int
    old: str
    new: str


@dataclass(frozen=True)
class LookupReport:
    """An op that several lookups need is listed under the first, which `shares_with` names."""

    name: str
    table: str
    is_train: bool
    keys: str  # The cutting point's op.
    output: str  # The op that gives the lookup's result.
    sources: Names  # The GetNext ops, placeholders and earlier lookups that feed the keys.
    path: Names  # A shortest way from a source to `keys`, with both ends.
    moved: Names
    stayed: Tuple[Stay, ...]  # noqa: UP006
    shares_with: Names
    prepare: str  # The op that deduplicates the keys.
    is_prepared_ahead: bool  # Whether that happens in the dataset.
    swap_ops: Names  # The ops that lowering added to give the lookup its rows.
    is_staged: bool = False  # Whether its rows come over channels.
    # Why not, for a training lookup on an accelerator. A phrase that follows "it", the table.
    in_step_because: Optional[str] = None  # noqa: UP045


@dataclass(frozen=True)
class PipelineReport:
    """One GetNext op that feeds lookups."""

    get_next: str
    new_get_next: Optional[str] = None  # None if the iterator was left as it was.  # noqa: UP045
    left_because: Optional[str] = None  # Why it was.  # noqa: UP045
    moved: Names = ()  # Ops that now run in the dataset. The graph keeps them; no step runs them.
    copied: Names = ()  # Constants and the like, which the dataset has its own copy of.
    rewired: Tuple[Edge, ...] = ()  # noqa: UP006
    step_cap: Optional[int] = None  # noqa: UP045
    dump: Optional[str] = None  # The name of its cut_graph file, if one was written.  # noqa: UP045


@dataclass(frozen=True)
class Report:
    """What a rewrite did. `str` gives a summary, with the first reasons why something stayed.

    Attributes:
        lookups: For each lookup, the names of the ops that moved and of those that stayed.
        pipelines: For each GetNext op that feeds lookups, what replaced it, or why nothing did.
        variables: After `ConvertHook`: for each big embedding variable, its table or why it stays.
    """

    lookups: Tuple[LookupReport, ...] = ()  # noqa: UP006
    pipelines: Tuple[PipelineReport, ...] = ()  # noqa: UP006
    variables: Tuple[VariableReport, ...] = ()  # noqa: UP006

    def __str__(self) -> str:
        ahead = sum(lookup.is_prepared_ahead for lookup in self.lookups)
        moved = sum(len(pipeline.moved) for pipeline in self.pipelines)
        lines = [
            f"{ahead} of {len(self.lookups)} lookups are prepared in the input pipeline. "
            f"{moved} ops moved there."
        ]
        staged = {lookup.table for lookup in self.lookups if lookup.is_train and lookup.is_staged}
        if staged:
            lines[0] += f" The swaps of {len(staged)} table(s) are staged."
        in_step = {
            each.table: each.in_step_because for each in self.lookups if each.in_step_because
        }
        notes = [f"  Table '{name}' swaps in the step: it {why}." for name, why in in_step.items()]
        notes += [
            f"  '{pipeline.get_next}' was not rewritten: {pipeline.left_because}."
            for pipeline in self.pipelines
            if pipeline.left_because
        ]
        notes += [
            f"  '{stay.op}', before lookup '{lookup.name}', stays in the step: it {stay.reason}."
            for lookup in self.lookups
            for stay in lookup.stayed
            if stay.cause == stay.op
        ]
        waiting = Counter(other.name for other in held_back(self).values())
        notes += [
            f"  Lookup '{name}' keeps {count} more in the step: one op deduplicates their keys."
            for name, count in waiting.items()
        ]
        if len(notes) > 10:
            notes[9:] = [f"  And {len(notes) - 9} more. Pass dump_graph=True to see them all."]
        converted = [str(ConversionReport(self.variables))] if self.variables else []
        return "\n".join(converted + lines + notes)

    def to_json(self) -> str:
        """The text of `report.json`."""
        fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(fields, indent=1)

    @staticmethod
    def from_json(text: str | bytes) -> Report:
        """The report that `to_json` wrote.

        Args:
            text: The JSON.

        Raises:
            ValueError: It is not a report that this release can read.
        """
        try:
            fields = json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The report is not valid JSON: {error}.") from error
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise ValueError("This is not a report of mx_rec's rewrite.")
        if fields.get("version") != VERSION:
            raise ValueError(
                f"The report has version {fields.get('version')!r}, and this release of mx_rec "
                f"reads version {VERSION}. Use the release that wrote it."
            )
        return _parse(Report, {"variables": [], **fields}, "report")  # Older reports have none.


def stay_of_keys(lookup: LookupReport) -> Stay | None:
    return next((stay for stay in lookup.stayed if stay.op == lookup.keys), None)


def held_back(report: Report) -> dict[str, LookupReport]:
    """For each lookup that is prepared in the step only because another's keys stay, that other."""
    in_step = [lookup for lookup in report.lookups if not lookup.is_prepared_ahead]
    causes = list(filter(stay_of_keys, reversed(in_step)))
    by_op = {cause.prepare: cause for cause in causes}
    # On several ranks, one op serves the tables of a step, and each has a `prepare` after that.
    by_sources = {cause.sources: cause for cause in causes if cause.is_train}
    found = {}
    for lookup in in_step:
        cause = by_op.get(lookup.prepare) or (lookup.is_train and by_sources.get(lookup.sources))
        if cause and lookup.prepare and lookup.moved and not stay_of_keys(lookup):
            found[lookup.name] = cause
    return found


def _parse(kind: Any, value: Any, where: str) -> Any:
    parts: Any = getattr(kind, "__args__", ())
    if type(None) in parts:
        return None if value is None else _parse(parts[0], value, where)
    if parts and isinstance(value, list):
        return tuple(_parse(parts[0], item, where) for item in value)
    if kind in _FIELDS and isinstance(value, dict):
        fields = _FIELDS[kind].items()
        given = {"is_staged": False, **value}  # Older reports lack it.
        return kind(*(_parse(of, given.get(name), f"{where}.{name}") for name, of in fields))
    if type(value) is not kind:
        raise ValueError(f"The report is damaged: {where} is missing, or has the wrong type.")
    return value


_FIELDS: dict[Any, dict[str, Any]] = {
    kind: typing.get_type_hints(kind)
    for kind in (Stay, Edge, LookupReport, PipelineReport, VariableReport, Report)
}
