"""One module for each subcommand.

Each has `register(subparsers)`, which adds its parser and sets `run` on it: a function from the parsed
arguments to the exit code. It imports TensorFlow only inside `run`, so that `--help` is quick.
"""
