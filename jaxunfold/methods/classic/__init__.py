"""Iterative Bayes and Wiener-SVD, for cross-checks."""
