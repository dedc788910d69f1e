"""Differentiable unfolding of detector-smeared spectra."""

import jax
import lazy_loader

__version__ = "0.3.0"

jax.config.update("jax_enable_x64", True)

# The names are in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
