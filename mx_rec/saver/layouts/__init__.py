"""Tables as plain arrays in files: NumPy's layout and Rec SDK's. See docs/serving.md."""
