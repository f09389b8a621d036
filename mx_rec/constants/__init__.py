"""Constants that Rec SDK programs import."""
