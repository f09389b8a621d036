"""Names of graph collections, and enumerations."""

from __future__ import annotations

import enum
from typing import Any

ASCEND_TIMESTAMP = "ASCEND_TIMESTAMP"
ASCEND_GLOBAL_HASHTABLE_COLLECTION = "ASCEND_GLOBAL_HASHTABLE_COLLECTION"
ASCEND_SPARSE_LOOKUP_ENTRANCE = "ASCEND_SPARSE_LOOKUP_ENTRANCE"
ASCEND_CUTTING_POINT_INITIALIZER = "ASCEND_CUTTING_POINT_INITIALIZER"
ASCEND_SPARSE_LOOKUP_LOCAL_EMB = "ASCEND_SPARSE_LOOKUP_LOCAL_EMB"
ASCEND_SPARSE_LOOKUP_ID_OFFSET = "ASCEND_SPARSE_LOOKUP_ID_OFFSET"

# Rec SDK's op libraries. `import_host_pipeline_ops` takes any of them.
LIBREC_TF_REC_V1_CPU_SO = "librecsdk_tf_rec_v1_cpu_ops.so"
LIBREC_TF_NPU_OPS_SO = "librecsdk_tf_npu_ops.so"
LIBREC_EOS_OPS_SO = "librec_eos_ops.so"

TRAIN_CHANNEL_ID = 0
EVAL_CHANNEL_ID = 1


class BaseEnum(enum.Enum):
    """An enumeration whose members can be found by their values.

    Example:
        >>> All2allGradientsOp.mapping("sum_gradients").name
        'SUM_GRADIENTS'
    """

    @classmethod
    def mapping(cls, value: object) -> Any:
        """Gives a member, or raises a KeyError that lists the choices.

        Args:
            value: A member, or its value.
        """
        for member in cls:
            if value is member or value == member.value:
                return member
        choices = ", ".join(repr(member.value) for member in cls)
        raise KeyError(f"{value!r} is not a {cls.__name__}. Choose from {choices}.")


class All2allGradientsOp(BaseEnum):
    SUM_GRADIENTS = "sum_gradients"
    SUM_GRADIENTS_AND_DIV_BY_RANKSIZE = "sum_gradients_and_div_by_ranksize"
