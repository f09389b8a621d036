"""The manual mode of Rec SDK, in which a program builds its own input pipeline."""
