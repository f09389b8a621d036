"""Finds the first step in which two dumps differ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from mx_rec.monitor import dump_files
from mx_rec.monitor.dump_files import Entry


@dataclass(frozen=True)
class Comparison:
    equal_steps: Sequence[int]  # Of those in both dumps, up to the first that differs.
    first_step: int | None
    differences: Sequence[str]  # In `first_step`.
    only_in: tuple[Sequence[int], Sequence[int]]  # The steps that the other dump lacks.


def compare(a: str, b: str, rtol: float = 0.0, atol: float = 0.0) -> Comparison:
    files = dump_files.files_in(a), dump_files.files_in(b)
    steps_a, steps_b = ({step for step, _ in found} for found in files)
    only_in = sorted(steps_a - steps_b), sorted(steps_b - steps_a)
    if not steps_a & steps_b:
        raise ValueError(f"{a} and {b} have no step in common. Dump the same steps in both runs.")
    ranks = sorted({rank for found in files for _, rank in found})
    equal: list[int] = []
    for step in tqdm(sorted(steps_a & steps_b), unit="step", delay=2, leave=False, disable=None):
        differences = []
        for rank in ranks:
            path_a, path_b = (found.get((step, rank)) for found in files)
            if path_a and path_b:
                found = _between(dump_files.read(path_a), dump_files.read(path_b), rtol, atol)
                differences += [f"rank {rank}, {text}" if ranks != [0] else text for text in found]
            elif path_a or path_b:
                differences.append(f"rank {rank}: only in {'A' if path_a else 'B'}")
        if differences:
            return Comparison(equal, step, differences, only_in)
        equal.append(step)
    return Comparison(equal, None, [], only_in)


def _between(a: Sequence[Entry], b: Sequence[Entry], rtol: float, atol: float) -> Iterator[str]:
    in_a, in_b = ({entry.title: entry for entry in entries} for entries in (a, b))
    for title in {**in_a, **in_b}:
        if title not in in_a or title not in in_b:
            yield f"{title}: only in {'A' if title in in_a else 'B'}"
            continue
        difference = _difference(_by_key(in_a[title]), _by_key(in_b[title]), rtol, atol)
        if difference is not None:
            yield f"{title}: {difference}"


def _by_key(entry: Entry) -> Entry:
    if entry.keys is None:
        return entry
    keys, firsts = np.unique(entry.keys, return_index=True)
    return Entry(entry.name, entry.values[firsts], keys)


def _difference(a: Entry, b: Entry, rtol: float, atol: float) -> str | None:
    if a.keys is not None and b.keys is not None and not np.array_equal(a.keys, b.keys):
        return f"other keys were dumped, such as {np.setxor1d(a.keys, b.keys)[0]}"
    x, y = a.values, b.values
    if x.shape != y.shape or (x.dtype != y.dtype and not x.dtype.kind == y.dtype.kind == "S"):
        return f"{x.dtype} {list(x.shape)} in A, {y.dtype} {list(y.shape)} in B"
    is_float = x.dtype.kind in "fc"
    with np.errstate(all="ignore"):
        differs = np.asarray(~np.isclose(x, y, rtol, atol, equal_nan=True) if is_float else x != y)
        if not differs.any():
            return None
        largest = f", by up to {np.abs(x[differs] - y[differs]).max():.3g}" if is_float else ""
    first = tuple(int(i) for i in np.unravel_index(differs.argmax(), differs.shape or (1,)))
    where = str(list(first)) if a.keys is None else f"key {a.keys[first[0]]}, column {first[1]}"
    values = f"{x[differs][0]!s} in A, {y[differs][0]!s} in B"
    if not x.shape:
        return values
    share = f"{differs.sum():,} of {differs.size:,}"
    return f"{share} values differ{largest}; first at {where}: {values}"
