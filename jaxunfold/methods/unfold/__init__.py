"""The default unfolding."""
