"""Lets a signature take a batch's tensors as its inputs, though the rewrite has replaced its iterator.

The model then reads the new iterator, and would ignore what is fed to the old one's tensors.
"""

from __future__ import annotations

from typing import Any, Iterable

from mx_rec.compat import tf
from mx_rec.compat.graph_defs import node_of
from mx_rec.saver.freezing.body import Body, data_inputs, tag_of


def detach(top: Body, signatures: Iterable[Any]) -> dict[str, str]:
    """Puts a placeholder in the place of each such input. Gives the nodes of the new batches."""
    forms: dict[str, list[str]] = {}
    batches = {}
    for node in top:
        tag = tag_of(node)
        if tag.get("role") == "batch":
            for index, new in enumerate(data_inputs(node)):
                same = [*_forms(new), *_forms(f"{tag['replaces']}:{index}")]
                forms.update(dict.fromkeys(same, same))
                for name in map(node_of, same):
                    batches[name] = f"the rewritten iterator of '{tag['replaces']}'"
    renamed: dict[str, str] = {}
    for signature in signatures:
        for info in signature.inputs.values():
            if info.name in forms and info.name not in renamed:
                renamed.update(dict.fromkeys(forms[info.name], _placeholder(top, info)))
        for info in (*signature.inputs.values(), *signature.outputs.values()):
            if info.name in renamed:
                info.name = renamed[info.name]
    top.rename_references(renamed)
    return {name: blame for name, blame in batches.items() if name in top.nodes}


def _placeholder(top: Body, info: tf.TensorInfo) -> str:
    node = tf.NodeDef(name=top.fresh_name("input"), op="Placeholder")
    node.attr["dtype"].type = info.dtype
    node.attr["shape"].shape.CopyFrom(info.tensor_shape)
    return f"{top.add(node).name}:0"


def _forms(tensor: str) -> list[str]:
    name, _, index = tensor.partition(":")
    return [name, f"{name}:0"] if index in ("", "0") else [tensor]
