"""The silent-fault guard, for hooks and callbacks alike. See docs/monitoring.md."""
