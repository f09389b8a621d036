"""Import paths that newer Rec SDK programs use."""

from mx_rec import lazy

__getattr__ = lazy.getter(__name__)
