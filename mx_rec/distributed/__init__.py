"""Several ranks: who they are, and what they exchange."""
