"""The strings that a frozen `top_k` gives back.

They are a table of their own, beside the one that is searched: it has the same keys, and rows of one
string. So it is stored, read and updated as any other. A model that only looks keys up has none.
"""

from __future__ import annotations

import numpy as np

from mx_rec.compat import tf
from mx_rec.saver.freezing.encodings import Encoding
from mx_rec.saver.freezing.rows import Served, VariablesWriter, write_keys

_SUFFIX = "-strings"  # No table has a hyphen in its name.


class _Strings(Encoding):
    name = "string"
    dtype = tf.string


ENCODING = _Strings()


def name_for(table: str) -> str:
    return table + _SUFFIX


def is_strings(name: str) -> bool:
    return name.endswith(_SUFFIX)


def write(writer: VariablesWriter, names: list[str], table: Served) -> int:
    """As `rows.write_table`. Gives the bytes that they take."""
    keys, texts = [], [b""]
    for chunk in table.chunks():
        keys.append(chunk.keys)
        texts += [b""] * len(chunk.keys) if chunk.strings is None else chunk.strings.tolist()
    writer.write(names[2], np.array(texts, object)[:, None])
    listed = np.concatenate([*keys, [np.iinfo(np.int64).max]])
    return write_keys(writer, names, listed) + sum(map(len, texts))
