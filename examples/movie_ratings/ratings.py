"""Reads ratings and genres in the `::` format of MovieTweetings and MovieLens."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Dict, Iterator, Sequence

import numpy as np

# Columns of one length, in order of time: "user", "movie" and "genres" as text, "rating" and "time".
Log = Dict[str, np.ndarray]

_ID = (r"[0-9]{1,18}", "a whole number")
# For each field: its name, what a header may call it, and the form of its values.
_RATINGS = (
    ("user", "user", *_ID),
    ("movie", "movie|item", *_ID),
    ("rating", "rating|score", r"[0-9]{1,9}(\.[0-9]+)?", "a number"),
    ("time", "time|date", r"[0-9]{1,10}", "a Unix time in seconds"),
)
_MOVIES = (
    ("movie", "movie|item|id", *_ID),
    ("title", "title|name", ".*", "text"),
    ("genres", "genre", "(?!.*::).*", "names joined by |"),
)


def read(directory: Path) -> Log:
    """ratings.dat, with the genres from movies.dat. A bad line is a ValueError that names it."""
    genres: dict[int, str] = {}
    path = directory / "movies.dat"
    for line, (movie, _, names) in _records(path, _MOVIES):
        joined = "|".join(filter(None, (name.strip() for name in names.split("|"))))
        if genres.setdefault(int(movie), joined) != joined:
            raise ValueError(f"{path}:{line}: movie {movie} is listed twice, with different genres")
    if not genres:
        raise ValueError(f"{path}: there are no movies")
    path = directory / "ratings.dat"
    records = [fields for _, fields in _records(path, _RATINGS)]
    if not records:
        raise ValueError(f"{path}: there are no ratings")
    users, movies, ratings, times = zip(*records)
    return _log(users, movies, [genres.get(int(movie), "") for movie in movies], ratings, times)


def _records(path: Path, layout: Sequence[tuple[str, ...]]) -> Iterator[tuple[int, list[str]]]:
    try:
        # Titles are not used, so a file with Latin-1 titles reads the same.
        text = path.read_text("utf-8-sig", "backslashreplace")
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror}") from None
    names, headings, patterns, forms = zip(*layout)
    matchers = [re.compile(pattern).fullmatch for pattern in patterns]
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        if "\0" in line:
            raise ValueError(f"{path}:{number}: this is not UTF-8 text")
        fields = line.split("::")
        if "title" in names and len(fields) > len(names):
            fields[1:-1] = ["::".join(fields[1:-1])]
        fields = [field.strip() for field in fields]
        if len(fields) != len(names):
            raise ValueError(f"{path}:{number}: expected {'::'.join(names)}, not {line[:80]!r}")
        if all(re.search(heading, field, re.I) for heading, field in zip(headings, fields)):
            continue
        for name, matches, form, field in zip(names, matchers, forms, fields):
            if not matches(field):
                raise ValueError(f"{path}:{number}: the {name} must be {form}, not {field[:80]!r}")
        yield number, fields


def _log(*columns: Sequence | np.ndarray) -> Log:
    dtypes = {"user": "O", "movie": "O", "genres": "O", "rating": "f4", "time": "i8"}
    log = {name: np.array(column, dtypes[name]) for name, column in zip(dtypes, columns)}
    return take(log, np.argsort(log["time"], kind="stable"))


def take(log: Log, rows: slice | np.ndarray) -> Log:
    return {name: column[rows] for name, column in log.items()}


def synthetic(count: int) -> Log:
    """The same log every time. Users are kind or harsh, and movies and genres are good or bad."""
    random = np.random.RandomState(0)
    size = count // 8 + 1
    users, movies = ((size * random.rand(count) ** power).astype(int) for power in (2, 3))
    names = np.array(["Action", "Comedy", "Crime", "Drama", "Horror", "Romance", "Sci-Fi", "War"])
    has_genre = random.rand(size, len(names)) < 0.25
    quality = random.normal(size=size) + has_genre @ random.normal(0, 0.5, len(names))
    liking = random.normal(size=size)[users] + quality[movies] + random.normal(size=count)
    return _log(
        [str(user + 1) for user in users],
        [f"{movie + 1:07d}" for movie in movies],
        ["|".join(names[has_genre[movie]]) for movie in movies],
        np.clip(np.round(7.3 + liking - liking.mean()), 0, 10),
        1_400_000_000 + random.randint(0, 180 * 86400, count),
    )


def load(
    directory: Path | None, rows: int | None, liked_from: float, is_quiet: bool = False
) -> tuple[Log, Log]:
    """The first 80% by time and the rest, each with the label "liked"."""
    log = synthetic(rows or 100_000) if directory is None else take(read(directory), slice(rows))
    log["liked"] = (log["rating"] >= liked_from).astype(np.float32)
    split = len(log["liked"]) * 4 // 5
    train, test = take(log, slice(split)), take(log, slice(split, None))
    if len(np.unique(test["liked"])) < 2:
        raise ValueError(
            f"the last {len(test['liked'])} ratings are held out, and need some below {liked_from:g} "
            "and some from there up. Give more ratings, or another --liked-from"
        )
    if not is_quiet:
        if directory is None:
            print("No --data was given, so these ratings are synthetic.")
        print(f"{split} ratings to train on, and {len(test['liked'])} later ones to test on")
    return train, test
