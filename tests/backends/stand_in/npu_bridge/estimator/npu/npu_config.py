import tensorflow.compat.v1 as tf


class NPURunConfig(tf.estimator.RunConfig):
    def __init__(
        self, iterations_per_loop=1, mix_compile_mode=False, enable_data_pre_proc=True, **arguments
    ):
        config = arguments.pop("session_config", None) or tf.ConfigProto()
        entry = config.graph_options.rewrite_options.custom_optimizers.add(name="NpuOptimizer")
        entry.parameter_map["iterations_per_loop"].i = iterations_per_loop
        entry.parameter_map["mix_compile_mode"].b = mix_compile_mode
        entry.parameter_map["enable_data_pre_proc"].b = enable_data_pre_proc
        super().__init__(session_config=config, **arguments)
