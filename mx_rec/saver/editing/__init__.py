"""`mx-rec checkpoint edit`: changes saved tables in place. See docs/cli.md."""

from mx_rec import lazy

__all__ = ["edit_checkpoint"]
__getattr__ = lazy.getter(__name__, {"edit_checkpoint": "editor"})
