"""Gives a graph's pipelines a profiler's timing ops."""

from __future__ import annotations

from mx_rec.compat import tf
from mx_rec.v1 import graph_model
from mx_rec.v1.inputs.state import Probe, Tensors

__all__ = ["Probe", "Tensors", "add"]


def add(graph: tf.Graph, probe: Probe) -> bool:
    """False if it is too late, because the graph's pipelines are built."""
    inputs = graph_model.of(graph).inputs
    inputs.probe = probe
    return not inputs.rewritten
