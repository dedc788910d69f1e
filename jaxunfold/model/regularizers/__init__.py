"""Penalties on a spectrum."""
