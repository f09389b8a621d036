"""What a stand-in cannot do, or does not need to."""

from __future__ import annotations

from typing import Any, Iterable, NoReturn

from mx_rec.compat import tf
from mx_rec.log import logger

_reported: set[tuple[str, str]] = set()


def from_estimator(name: str) -> Any:
    """A class of `tf.estimator`. Where there is none, one that can be imported and not used."""
    if hasattr(tf, "estimator"):
        return getattr(tf.estimator, name)

    def refuse(cls: type, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(
            f"{cls.__name__} needs tf.estimator, which TensorFlow {tf.VERSION} does not have. Use "
            "TensorFlow 2.15 or older, or a Session."
        )

    return type(name, (), {"__new__": refuse})


class NeedsCard:
    """Stands for a module, class or function, so that it can be imported. Using it is an error."""

    def __init__(self, name: str, remedy: str) -> None:
        self._message = (
            f"{name} needs Huawei's plug-in, and mx_rec has no stand-in for it. {remedy}"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(self._message)

    def __getattr__(self, name: str) -> NeedsCard:
        if name.startswith("_"):
            raise AttributeError(name)
        return self


def for_the_card(what: str, names: Iterable[str] = ("",)) -> None:
    """Logs, once, a call or its arguments that only a real card acts on."""
    new = [name for name in names if (what, name) not in _reported]
    _reported.update((what, name) for name in new)
    if new:
        logger.info("%s(%s) has no effect without a real card.", what, ", ".join(new))
