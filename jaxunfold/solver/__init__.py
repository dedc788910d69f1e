"""Newton steps, their derivatives and batches of them, for any objective."""
