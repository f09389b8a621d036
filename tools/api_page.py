"""Rebuilds the reference in docs/api.md from the docstrings: python -m tools.api_page

The page says what is public. A `<!-- docstrings` comment lists calls as `module:name`, one a line,
a class with the members to show after it. The text from there to `<!-- end -->` is replaced.
"""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any, Iterator, Sequence

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

_BLOCK = re.compile(r"<!-- docstrings\n(.*?)\n-->.*?<!-- end -->", re.DOTALL)
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)
_LINK = re.compile(r"docs/(([\w-]+)\.md(?:#([\w-]+))?)")
_STARS = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
_NOT_CALLED = (Exception, enum.Enum)


class Call:
    """A public function, class or member, and the parts of its docstring."""

    def __init__(self, path: str, *members: str) -> None:
        self.path = path
        self.module, self.qualified = path.split(":")
        names = self.qualified.split(".")
        self.name = names[-1]
        self.value: Any = functools.reduce(getattr, names, importlib.import_module(self.module))
        self.members = [Call(f"{path}.{member}") for member in members]
        self.summary, *parts = _SECTION.split(inspect.cleandoc(self.value.__doc__ or ""))
        self.sections = dict(zip(parts[::2], map(textwrap.dedent, parts[1::2])))

    def entries(self, section: str) -> list[tuple[list[str], str]]:
        """The names and the text of each `a, b: text`, whose further lines are indented."""
        found = re.split(r"\n(?=\S)", self.sections.get(section, "").strip())
        pairs = (" ".join(entry.split()).partition(": ") for entry in found if entry)
        return [(names.split(", "), text) for names, _, text in pairs]

    @property
    def is_callable(self) -> bool:
        """Not so for a property, or for a class that programs only receive or inherit."""
        if inspect.isclass(self.value) and "Args" not in self.sections:
            return "Attributes" not in self.sections and not issubclass(self.value, _NOT_CALLED)
        return callable(self.value)

    def parameters(self) -> dict[str, inspect.Parameter]:
        """By their names in `Args`."""
        # Importing tf.estimator gives the base class of hooks an __init__ that takes anything.
        is_bare = inspect.isclass(self.value) and not any(
            base.__module__.startswith("mx_rec") and {"__init__", "__new__"} & set(vars(base))
            for base in self.value.__mro__
        )
        if is_bare or not self.is_callable:
            return {}
        found = dict(inspect.signature(self.value).parameters)
        if "." in self.qualified:
            found.pop("self", None)
        return {_STARS.get(each.kind.name, "") + name: each for name, each in found.items()}

    def signature(self) -> str:
        parameters = self.parameters()
        names, kinds = list(parameters), [each.kind.name for each in parameters.values()]
        if "KEYWORD_ONLY" in kinds and "VAR_POSITIONAL" not in kinds:
            names.insert(kinds.index("KEYWORD_ONLY"), "*")
        return f"({', '.join(names)})" if self.is_callable else ""


def calls_on(page: str) -> list[Call]:
    return [Call(*line.split()) for block in _BLOCK.findall(page) for line in block.splitlines()]


def rebuilt(page: str) -> str:
    names = [call.name for call in calls_on(page)]

    def block(match: re.Match[str]) -> str:
        parts = [f"<!-- docstrings\n{match[1]}\n-->"]
        for call in calls_on(match[0]):
            package = f"{call.module.split('.')[-1]}." if names.count(call.name) > 1 else ""
            parts += [f"### {package}{call.name}", *_paragraphs(call, call.path.replace(":", "."))]
        return _LINK.sub(_link, "\n\n".join([*parts, "<!-- end -->"]))

    return _BLOCK.sub(block, page)


def _paragraphs(call: Call, title: str) -> Iterator[str]:
    yield textwrap.fill(f"**`{title}{call.signature()}`**", 110, break_long_words=False)
    yield call.summary.strip()
    parameters = call.parameters()
    if "Args" in call.sections:
        rows = [
            [_code([name + _default(parameters.get(name)) for name in names]), text]
            for names, text in call.entries("Args")
        ]
        yield _table(["Argument", "Meaning"], rows)
    if "Attributes" in call.sections:
        rows = [[_code(names), text] for names, text in call.entries("Attributes")]
        yield _table(["Attribute", "Meaning"], rows)
    outcomes = [
        f"- *{section}:* {' '.join(call.sections[section].split())}"
        for section in ("Returns", "Yields")
        if section in call.sections
    ]
    outcomes += [f"- *Raises* {_code(names)}: {text}" for names, text in call.entries("Raises")]
    if outcomes:
        yield "\n".join(outcomes)
    if "Example" in call.sections:
        yield f"```pycon\n{call.sections['Example'].strip()}\n```"
    for member in call.members:
        yield from _paragraphs(member, member.qualified)


def _default(parameter: inspect.Parameter | None) -> str:
    if parameter is None or parameter.default is parameter.empty:
        return ""
    return "=" + getattr(parameter.default, "__name__", repr(parameter.default).replace("'", '"'))


def _code(words: Sequence[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _link(match: re.Match[str]) -> str:
    target, page, anchor = match.groups()
    text = (anchor or page).replace("-", " ")
    if match.string.endswith(". ", 0, match.start()):
        text = text.capitalize()
    return f"[{text}]({target.replace('api.md#', '#')})"


if __name__ == "__main__":
    PAGE.write_text(rebuilt(PAGE.read_text("utf-8")), "utf-8")
