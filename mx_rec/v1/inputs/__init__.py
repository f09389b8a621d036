"""A program's input: its iterators, step caps, and Rec SDK's manual pipeline."""
