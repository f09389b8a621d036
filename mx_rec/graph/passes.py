"""What a pass of the rewrite is, and how a list of them runs."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Callable, Iterator, NamedTuple, Sequence

from mx_rec.compat import tf
from mx_rec.graph.dumps import Dump
from mx_rec.graph.pipeline import Pipeline
from mx_rec.graph.report import Report
from mx_rec.log import logger
from mx_rec.v1.inputs import caps
from mx_rec.v1.lookups import lowering


@dataclass
class Context:
    """One rewrite: what is asked of it, and then what each pass leaves for the later ones."""

    graph: tf.Graph
    moves: bool  # False leaves the iterators as they are, but for their step caps.
    dump: Dump | None
    lowered: lowering.Plan = field(init=False)
    added: set[tf.Operation] = field(init=False)  # The ops that lowering built.
    capped: caps.Plan = field(init=False)
    pipelines: dict[tf.Operation, Pipeline] = field(default_factory=dict)  # By old GetNext op.
    report: Report = field(init=False)


class Plan(NamedTuple):
    summary: str
    apply: Callable[[], None]  # Edits the existing ops.


# It may build new ops, and raises if the graph will not do. It must leave the existing ops running
# as they did, since a later pass may still refuse.
Pass = Callable[[Context], Plan]


def run(passes: Sequence[Pass], context: Context) -> None:
    """No plan is applied until all are made."""
    plans = []
    for each in passes:
        with _named_in_errors(each, "planning"):
            plans.append(each(context))
        logger.debug("The rewrite's pass '%s' plans to %s.", each.__name__, plans[-1].summary)
    for each, plan in zip(passes, plans):
        with _named_in_errors(each, "applying"):
            plan.apply()


@contextlib.contextmanager
def _named_in_errors(running: Pass, stage: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note = f"The rewrite stopped while {stage} its pass '{running.__name__}'."
        if error.args == (str(error),):
            error.args = (f"{error}\n{note}",)
        else:  # It makes its message from other fields, as TensorFlow's errors do.
            logger.error("%s", note)
        raise
