import tensorflow.compat.v1 as tf

from npu_bridge.estimator.npu.npu_config import NPURunConfig


class NPUEstimator(tf.estimator.Estimator):
    def __init__(self, model_fn, model_dir=None, config=None):
        if not isinstance(config, NPURunConfig):
            raise ValueError("config must be an NPURunConfig")
        super().__init__(model_fn, model_dir, config)
