from mx_rec.distributed.gradient_kind import is_table  # noqa: F401
from mx_rec.distributed.gradient_kind import of as kind_of  # noqa: F401
