"""A program's input: its iterators, step caps, and the calls of Rec SDK's manual mode."""
