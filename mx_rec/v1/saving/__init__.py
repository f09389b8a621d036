"""Tables under a `Saver` and a warm start."""
