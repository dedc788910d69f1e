"""How parameters make a spectrum."""
