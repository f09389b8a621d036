"""What Rec SDK changes in TensorFlow.

Each module has `install()`, which is called once, in Rec SDK mode, when TensorFlow has been imported.
"""
