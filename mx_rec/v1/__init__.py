"""The graph-mode front end, for programs that use sessions and Estimators."""
