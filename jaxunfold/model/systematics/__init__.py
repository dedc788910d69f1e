"""Nuisance parameters, their priors and their effects."""
