"""`jax.jit`, set up for programs of many small kernels."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxunfold._core.arrays import is_traced, to_host, unlabelled
from jaxunfold.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_staging(*arguments: object) -> bool:
    """Whether a call is part of a caller's transformation, as under `jit` it is even with concrete arguments."""
    # The cheapest operation there is: it does nothing, yet a trace records it.
    return is_traced(checkpoint_name(0.0, "probe")) or is_traced(arguments)


@functools.cache
def _first_process() -> int:
    return os.getpid()


def refuse_fork() -> None:
    """A forked process has none of the threads that JAX waits for, and would hang."""
    if _first_process() != os.getpid():
        raise InputError(
            'JAX cannot run in a process that was forked after a fit: use multiprocessing.get_context("spawn"), '
            "or fit_each, scan and toys, which use every core"
        )


def jit_for_users(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`jax.jit` for a public function of arrays, which may be given Series or quantities.

    The arguments whose defaults are texts or integers are static.
    """
    parameters = inspect.signature(function).parameters
    static = [name for name, parameter in parameters.items() if isinstance(parameter.default, str | int)]
    jitted = jax.jit(function, static_argnames=static)

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        refuse_fork()
        names = itertools.chain(parameters, itertools.repeat(""))
        return jitted(*map(unlabelled, names, arguments), **{k: unlabelled(k, v) for k, v in keywords.items()})

    return checked


def _options() -> dict[str, int | bool | str]:
    """These compile our programs several times faster, and run them no slower."""
    if jax.default_backend() == "gpu":
        # Otherwise kernels are generated and timed for each of many small matrix products, which can take a minute.
        return {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
    if jax.default_backend() != "cpu":
        return {}
    # That pass splits each sum of over 32 numbers into several kernels.
    options: dict[str, int | bool | str] = {
        "xla_backend_optimization_level": 1,
        "xla_disable_hlo_passes": "tree_reduction_rewriter",
    }
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
        # That library is fast for matrix products, and slow for sums of other terms.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return options


class jitted(Generic[Arguments, Result]):
    """A jitted function. Only the outermost `jit` may have compiler options, so there are two versions."""

    def __init__(self, function: Callable[Arguments, Result], static_argnums: tuple[int, ...] = ()):
        functools.update_wrapper(self, function)
        self.function = function
        self.static_argnums = static_argnums
        self.nested = jax.jit(function, static_argnums=static_argnums)

    @functools.cached_property
    def outermost(self) -> jax.stages.Wrapped:
        # Asking for the backend starts it, which an import must not do.
        return jax.jit(self.function, static_argnums=self.static_argnums, compiler_options=_options())

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        refuse_fork()
        return (self.nested if is_staging(arguments, keywords) else self.outermost)(*arguments, **keywords)


class compiled(jitted[Arguments, Result]):
    """A jitted function whose concrete results are NumPy's."""

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return to_host(super().__call__(*arguments, **keywords))
