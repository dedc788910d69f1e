"""What every method returns, and what can be computed from it."""
