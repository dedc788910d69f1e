"""Posteriors by Hamiltonian Monte Carlo."""
