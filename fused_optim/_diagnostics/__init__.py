"""`explain` and the self-check."""
