"""The statistical model and its parts, as pure JAX."""
