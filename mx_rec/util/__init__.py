"""Import paths that Rec SDK programs use."""

from mx_rec import lazy

_HOMES = {
    "ConfigInitializer": "initialize",
    "init": "initialize",
    "terminate_config_initializer": "initialize",
    "get_dense_and_sparse_variable": "variable",
    "get_device_id": "communication.hccl_ops",
    "get_local_rank_size": "communication.hccl_ops",
    "get_rank_id": "communication.hccl_ops",
    "get_rank_size": "communication.hccl_ops",
    "hccl_ops": "tf_version_adapter",
    "import_host_pipeline_ops": "ops",
}
__all__ = ["communication", *_HOMES]
__getattr__ = lazy.getter(__name__, _HOMES)
