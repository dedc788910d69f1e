"""Fits, scans and posteriors of a model."""
