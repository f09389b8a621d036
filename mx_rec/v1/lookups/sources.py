from mx_rec.compat.sources import is_source  # noqa: F401
