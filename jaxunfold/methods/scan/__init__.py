"""Fits over a grid of regularisation strengths, and the choice among them."""
