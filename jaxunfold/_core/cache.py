"""Compiled programs, kept between processes in a private folder.

A program is filed under a digest of its text. To find it without tracing, a second entry leads there from its recipe:
the function, and the structure of its arguments. That exists only if the recipe names none of a user's code.
A cache only saves time, so whatever goes wrong in it is a miss.
"""

import hashlib
import io
import os
import pickle
import re
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.stages import Compiled
from jax.tree_util import PyTreeDef
from jaxlib.xla_client import get_topology_for_devices

MOST_BYTES = 2**28

_LIBRARIES = ["jax", "jaxlib", "numpy", "scipy", "equinox", "jaxtyping", "blackjax", "optax"]
_KNOWN = {"jaxunfold", "builtins", "functools", *_LIBRARIES}
_TRACED = re.compile(r"jaxunfold\.(_core|detector|model|solver|results|methods|validation)\.")


def kept(lower: Callable[[], jax.stages.Lowered], recipe: object, setting: object) -> Compiled:
    """`lower().compile()`, from the folder if it is there. `setting` prints all else that the code depends on."""
    device = jax.local_devices()[:1]
    try:
        folder = _folder()
        # The fingerprint tells apart the processors of a cluster that shares one home.
        machine = get_topology_for_devices(device).fingerprint(), device[0].client.platform_version
    except Exception:
        return lower().compile()

    def path(*parts: object) -> Path:
        text = repr([parts, setting, machine, os.getenv("XLA_FLAGS"), jax.__version__, jaxlib.__version__])
        return folder / f"{hashlib.sha256(text.encode()).hexdigest()}.compiled"

    def load(name: str, given: PyTreeDef, returned: PyTreeDef) -> Compiled:
        return serialize_executable.deserialize_and_load(_read(folder / name), given, returned, None, device)

    shortcut = None
    with suppress(Exception):
        shortcut = path(_pickled(recipe), _definitions(), _IMPORTED, _sources())
        program = load(*pickle.loads(_read(shortcut)))
        # Lowering a decomposition loads LAPACK, without which a program that has one would crash.
        jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))
        return program
    lowered = lower()
    try:
        # The text does not say which of the arguments it takes.
        code = path(lowered.as_text(), sorted(lowered._lowering.compile_args["kept_var_idx"]))
        entry = code.name, lowered.in_tree, lowered.out_tree
        program = load(*entry)
    except Exception:
        program = lowered.compile()
        with suppress(Exception):
            if program.runtime_executable().local_devices() == device:  # type: ignore[union-attr]
                _write(code, serialize_executable.serialize(program)[0])
    with suppress(Exception):
        if shortcut and pickle.loads(_pickled(entry)) == entry and _sources() == _IMPORTED:
            _write(shortcut, _pickled(entry))
    return program


def _folder() -> Path:
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        raise LookupError("the user has another cache, or wants none")
    folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxunfold")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    _require_private(folder)
    return folder


def _require_private(file: Path | int) -> None:
    """An entry is code, which loading it runs."""
    status = os.stat(file)
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        _require_private(file.fileno())
        with suppress(OSError):
            os.utime(path)
        return zlib.decompress(file.read())  # which checks a sum


def _write(path: Path, content: bytes) -> None:
    """Others see all of it or nothing. Then the entries that were used longest ago go, until the rest fit."""
    with suppress(FileNotFoundError), tempfile.NamedTemporaryFile(dir=path.parent, suffix=path.suffix) as draft:
        draft.write(zlib.compress(content, 1))
        draft.flush()
        os.replace(draft.name, path)
    room = MOST_BYTES
    for entry in sorted(path.parent.glob("*.compiled"), key=os.path.getmtime, reverse=True):
        room -= entry.stat().st_size
        if room < 0:
            entry.unlink()


def _origin(thing: object, known: set[str] = _KNOWN) -> str:
    """Its module, unless that is a user's, whose code may have changed under the same name."""
    module = thing.__globals__["__name__"] if isinstance(thing, FunctionType) else getattr(thing, "__module__", "")
    if module and module.partition(".")[0] not in known:
        raise LookupError(module)
    return module


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: object) -> str | tuple:
        module = _origin(thing)
        if isinstance(thing, FunctionType):
            # Where it is written, and what it encloses.
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            return list, ([module, *thing.__code__.co_positions(), cells, thing.__defaults__, thing.__kwdefaults__],)
        if isinstance(thing, ModuleType) and thing.__name__ in _LIBRARIES:
            return str, (thing.__name__,)
        # Equinox knows its mark for an absent field by identity.
        return "MISSING" if type(thing).__name__ == "_Missing" else NotImplemented


def _pickled(thing: object) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.fast = True  # equal objects give equal bytes, whichever of their parts are shared
    pickler.dump(thing)
    return file.getvalue()


def _definitions() -> object:
    """The package as it is in memory, where a program may have replaced a constant, a function or a method."""
    things = [each for name in sorted(sys.modules) if _TRACED.match(name) for each in vars(sys.modules[name]).values()]
    things += [getattr(each, "fget", each) for kind in things if isinstance(kind, type) for each in vars(kind).values()]
    known = _KNOWN | sys.stdlib_module_names
    origins = [_origin(each, known) for each in things if callable(each)]
    return origins, [each for each in things if isinstance(each, int | float)]


def _sources() -> object:
    """When each file of the package was last changed, and each library installed."""
    libraries = [spec.origin for spec in map(find_spec, _LIBRARIES) if spec]
    return {path: os.path.getctime(str(path)) for path in [*Path(__file__).parents[1].rglob("*.py"), *libraries]}


_IMPORTED = _sources()
