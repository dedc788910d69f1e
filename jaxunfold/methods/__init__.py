"""The ways from counts to a spectrum."""
