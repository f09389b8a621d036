"""The `mx-rec` command."""
