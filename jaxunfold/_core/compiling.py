"""`jax.jit`, set up for programs of many small kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxunfold._core.arrays import is_traced


def is_staging(*arguments: Any) -> bool:
    """Whether a call is part of a caller's transformation, as under `jit` it is even with concrete arguments."""
    # The cheapest operation there is: it does nothing, yet a trace records it.
    return is_traced(arguments) or is_traced(checkpoint_name(0.0, "probe"))


def _options() -> dict[str, Any]:
    """On a CPU these compile our programs up to three times faster, and run them no slower."""
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


class Compiled:
    """A jitted function. Only the outermost `jit` may have compiler options, so there are two versions."""

    def __init__(self, function: Callable, static_argnums: tuple[int, ...] = ()):
        functools.update_wrapper(self, function)
        self.jit = functools.partial(jax.jit, function, static_argnums=static_argnums)
        self.nested = self.jit()

    @functools.cached_property
    def outermost(self) -> Any:
        # Asking for the backend starts it, which an import must not do.
        return self.jit(compiler_options=_options())

    def __call__(self, *arguments: Any) -> Any:
        return (self.nested if is_staging(arguments) else self.outermost)(*arguments)


def compiled(function: Callable) -> Callable:
    return Compiled(function)
