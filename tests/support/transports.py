"""The ways in which staged swaps can travel, each with the settings and the session that it needs."""

import contextlib
from typing import NamedTuple

from mx_rec.backends import ascend
from tests.support.accelerator import SECOND_CPU, with_second_cpu
from tests.support.card import emulated_card


class Transport(NamedTuple):
    is_card: bool
    shared_memory: bool

    def settings(self, **more):
        """For `init`."""
        place = {"backend": "ascend"} if self.is_card else {"device": SECOND_CPU}
        return {**place, "use_shm_swap": self.shared_memory, **more}

    def config(self, config=None, is_whole=True, steps=1):
        """With `is_whole` a card has the settings of Rec SDK's programs, and no mixed mode."""
        if not self.is_card:
            return with_second_cpu(config)
        config = ascend.session_config(config)
        entry = config.graph_options.rewrite_options.custom_optimizers[0].parameter_map
        entry["mix_compile_mode"].b, entry["enable_data_pre_proc"].b = not is_whole, is_whole
        entry["iterations_per_loop"].i = steps
        return config

    def machine(self):
        return emulated_card() if self.is_card else contextlib.nullcontext()


TRANSPORTS = {
    "process": Transport(False, False),
    "process_shm": Transport(False, True),
    "acltdt": Transport(True, False),
    "card_shm": Transport(True, True),
}
