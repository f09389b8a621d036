"""`collision_free`: finds the `Hashing` layers whose buckets can go, since only tables see their ids."""

from __future__ import annotations

import collections
from typing import Any, Mapping, Sequence

from mx_rec.compat import keras_models
from mx_rec.compat.keras import keras

_CARRIERS = (keras.layers.Reshape, keras.layers.Flatten, keras.layers.Identity)


def find(
    model: Any, layers: Sequence[Any], kept: Mapping[Any, str]
) -> tuple[dict[Any, list[Any]], dict[Any, str]]:
    """The hashes of those of `layers` whose buckets can go, and for each other one, why not.

    `kept` has the reasons that are known already.
    """
    sources, users = collections.defaultdict(list), collections.defaultdict(list)
    for parent in keras_models.layers_of(model):
        calls = keras_models.calls_in(parent)
        if calls is None:
            children = keras_models.layers_of(parent, recursive=False)
            calls = [call for child in children for call in ((None, child), (child, None))]
        for source, user in calls:
            sources[user].append(source)
            users[source].append(user)

    hashes, kept = {}, dict(kept)
    for layer in layers:
        found = _ends(layer, sources)
        if not all(_hashes_into(each, layer) for each in found):
            reason = "its ids do not come straight from a Hashing layer of its size, in one graph"
            kept.setdefault(layer, reason)
        elif layer not in kept:
            hashes[layer] = found
    while True:
        shared = {
            layer: user
            for layer, found in hashes.items()
            for each in found
            for user in _ends(each, users)
            if user not in hashes
        }
        if not shared:
            return hashes, kept
        for layer, user in shared.items():
            del hashes[layer]
            kept[layer] = (
                f"'{user.name}' takes the same ids" if user else "its ids go elsewhere too"
            )


def _ends(start: Any, neighbours: Mapping[Any, list[Any]]) -> list[Any]:
    """Past the layers that hand ids on unchanged."""
    reached = list(dict.fromkeys(neighbours[start]))
    for each in reached:
        if type(each) in _CARRIERS:
            reached += [other for other in neighbours[each] if other not in reached]
    return [each for each in reached if type(each) not in _CARRIERS]


def _hashes_into(source: Any, layer: Any) -> bool:
    return (
        type(source) is keras.layers.Hashing
        and (source.output_mode, source.compute_dtype) == ("int", "int64")
        and source.num_bins <= layer.input_dim
    )
