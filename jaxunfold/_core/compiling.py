"""`jax.jit`, set up for programs of many small kernels."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Generic, ParamSpec, TypeVar

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.tree_util import PyTreeDef

from jaxunfold._core.arrays import Array, is_traced, to_host, unlabelled
from jaxunfold._core.cache import kept
from jaxunfold.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# One takes up to 20 MB and 600 memory maps, and Linux ends a process that needs over 65,530 of those.
MOST_PROGRAMS = 64


def is_staging(*arguments: object) -> bool:
    """Whether a call is part of a caller's transformation, as under `jit` it is even with concrete arguments."""
    # The cheapest operation there is: it does nothing, yet a trace records it.
    return is_traced(checkpoint_name(0.0, "probe")) or is_traced(*arguments)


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
    signature = inspect.signature(function)
    static = [place for place, each in enumerate(signature.parameters.values()) if isinstance(each.default, str | int)]
    program: Callable[..., Result] = jitted(function, static)

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return program(*map(unlabelled, bound.arguments, bound.args))

    return checked


def fingerprint(function: Callable[..., object], *arguments: object) -> int:
    """Of what a user's function computes now. JAX knows it by identity alone, and misses that a global has changed."""
    traced = jax.make_jaxpr(lambda *given: function(*given))(*arguments)
    enclosed = [np.asarray(each).tobytes() for each in traced.consts if not is_traced(each)]
    return zlib.crc32(b"".join([str(traced).encode(), *enclosed]))


def compiler_options() -> dict[str, int | bool | str]:
    """The options with which jaxunfold compiles its own programs, several times faster than with XLA's defaults.

    With them, XLA generates and times no matrix kernels on a GPU, and optimises less on a CPU. JAX takes options only
    from the outermost `jit`, so give them to yours. They hold for that function alone. A large network inside it may
    run faster without them.

    Returns:
        The options for the present device and version of JAX.

    Examples:
        >>> import jax
        >>> gradient = jax.jit(jax.grad(lambda x: x**2), compiler_options=ju.compiler_options())
        >>> print(gradient(3.0))
        6.0
    """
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


class _Program(Generic[Result]):
    """A function of the leaves of one kind of arguments. What JAX has traced and compiled for it goes when it does."""

    def __init__(self, function: Callable[..., Result], static: tuple, structure: PyTreeDef, *setting: object):
        def flat(*leaves: Array) -> Result:
            arguments, keywords = jax.tree.unflatten(structure, leaves)
            for place, value in static:
                arguments.insert(place, value)
            return function(*arguments, **keywords)

        flat.__name__ = getattr(function, "__name__", "flat")
        self.flat = flat
        self.nested = jax.jit(flat)
        self.recipe = function, static, structure
        self.setting = setting
        self.lock = threading.Lock()
        self.executable: jax.stages.Compiled | None = None

    def run(self, leaves: list[Array]) -> Result:
        with self.lock:
            if self.executable is None:
                # Only the outermost `jit` may have options.
                outermost = jax.jit(self.flat, compiler_options=compiler_options())
                self.executable = kept(
                    lambda: outermost.lower(*leaves), self.recipe, (self.setting, compiler_options())
                )
        try:
            return self.executable(*leaves)
        except TypeError:
            # A user's function encloses a traced value, which became one more input.
            return self.nested(*leaves)


_outermost = functools.lru_cache(MOST_PROGRAMS)(_Program)
_nested = functools.lru_cache(MOST_PROGRAMS)(_Program)
# Threads that miss at once would each compile.
_lookup = threading.Lock()


class jitted(Generic[Arguments, Result]):
    """`jax.jit`, with programs that are bounded in number and kept between processes."""

    def __init__(self, function: Callable[Arguments, Result], static_argnums: Sequence[int] = ()):
        functools.update_wrapper(self, function)
        self.function = function
        self.static_argnums = static_argnums

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        refuse_fork()
        static = tuple((place, arguments[place]) for place in self.static_argnums)
        dynamic = [value for place, value in enumerate(arguments) if place not in self.static_argnums]
        leaves, structure = jax.tree.flatten((dynamic, keywords))
        key = self.function, static, structure, *map(jax.typeof, leaves)
        # Logging compilations must not cause any.
        settings = jax.config.values | {"jax_log_compiles": None}
        if is_staging(*leaves) or settings["jax_disable_jit"]:
            return _nested(*key).nested(*leaves)
        places = (getattr(leaf, "committed", None) and leaf.sharding for leaf in leaves)
        with _lookup:
            program = _outermost(*key, *places, *settings.values())
        return program.run(leaves)


class compiled(jitted[Arguments, Result]):
    """A jitted function whose concrete results are NumPy's."""

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return to_host(super().__call__(*arguments, **keywords))
