"""Learning link costs from observed flows."""
