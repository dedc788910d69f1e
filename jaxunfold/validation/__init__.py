"""Pseudo-experiments, and the checks that are built on them."""
