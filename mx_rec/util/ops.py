"""The ops that Rec SDK programs call by hand."""

from mx_rec.v1.host_ops import HostPipelineOps, import_host_pipeline_ops

__all__ = ["HostPipelineOps", "import_host_pipeline_ops"]
