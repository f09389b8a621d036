"""Import paths that newer Rec SDK programs use."""
