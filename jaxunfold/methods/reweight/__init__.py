"""Unfolding without bins: a weight for each simulated event."""
