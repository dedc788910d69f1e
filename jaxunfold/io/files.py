"""What every reader and writer shares: `file:name` addresses, the extra, size limits and atomic writes."""

from __future__ import annotations

import contextlib
import difflib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypedDict

from jaxunfold._core import InputError

FilePath: TypeAlias = str | os.PathLike[str]

MAX_NUMBERS = 500_000_000  # 4 GB in double precision

_MOST_LISTED = 20  # names in a message, which is one line
_FORMATS = {
    "numpy": (".npy", ".npz"),
    "parquet": (".parquet", ".pq"),
    "hdf5": (".h5", ".hdf", ".hdf5"),
    "root": (".root",),
}


class Layout(TypedDict, total=False):
    """The keywords with which the readers settle text that can be read in two ways.

    Such text is refused until one of them is given. "Input files and tables" in the manual lists the cases.

    Attributes:
        decimal: the decimal mark, "." or ",".
        header: whether the first row holds names, and so is no data.
        index: whether the first column holds labels, and so is no data.

    Examples:
        >>> np.savetxt("counts.csv", [[0, 1], [150, 170]], fmt="%d", delimiter=",")
        >>> ju.io.read_vector("counts.csv", header=True)
        array([150., 170.])
    """

    decimal: str | None
    header: bool | None
    index: bool | None


class Address(NamedTuple):
    """A file and, where one was given, the name of something in it."""

    path: Path
    name: str | None

    @property
    def format(self) -> str:
        """One of "numpy", "parquet", "hdf5" and "root", by the file's ending; else "text"."""
        return next((name for name, ends in _FORMATS.items() if self.path.suffix.lower() in ends), "text")

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)


def locate(source: FilePath) -> Address:
    """Split `file` or `file:name`; the file's own path may hold colons too."""
    text = os.path.expanduser(source)
    pieces = text.split(":")
    for cut in range(len(pieces), 0, -1):
        if os.path.isfile(path := ":".join(pieces[:cut])):
            return Address(Path(path), ":".join(pieces[cut:]) or None)
    raise InputError(f"{text} is a folder, not a file" if os.path.isdir(text) else f"{text}: no such file")


def pick(wanted: str | int | None, names: Iterable[str], noun: str) -> str:
    """The name that `wanted` means: itself, itself in another letter case, or the only one there is."""
    names = list(names)
    if wanted is None:
        found = names
    elif isinstance(wanted, str):
        found = [name for name in names if name == wanted]
        found = found or [name for name in names if _plain(name) == _plain(wanted)]
    else:
        found = names[wanted:][:1]
    if len(found) == 1:
        return found[0]
    if not names:
        raise InputError(f"it holds no {noun}")
    if wanted is None:
        raise InputError(f"say which {noun} to read, as file:name; it has {_listed(names)}")
    if found:
        raise InputError(f"more than one {noun} is called {wanted!r}")
    if len(names) > _MOST_LISTED:
        names.sort(key=lambda name: str(wanted).casefold() not in name.casefold())
    raise InputError(f"it has no {noun} {wanted!r}{nearest(str(wanted), names)}")


def nearest(wanted: str, names: Iterable[str]) -> str:
    """The end of a complaint about a name: the choices, and the one that may be meant."""
    close = difflib.get_close_matches(wanted, names := list(names), 1)
    return f", only {_listed(names)}" + "".join(f"; did you mean {name!r}?" for name in close)


def _plain(name: str) -> list[str]:
    return name.casefold().replace("_", " ").split()


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(repr(name[:60]) for name in names[:_MOST_LISTED]) + more


def check_size(numbers: int) -> None:
    """Refuse to hold more than `MAX_NUMBERS` in memory."""
    if numbers > MAX_NUMBERS:
        raise InputError(
            f"{numbers:,} numbers are more than the {MAX_NUMBERS:,} that are read at once; "
            "for events, name fewer columns or read chunks with iter_table"
        )


@contextlib.contextmanager
def io_extra() -> Iterator[None]:
    """Around the import of an optional library: if it is missing, say how to install it."""
    try:
        yield
    except ImportError as error:
        library = (error.name or "the io extra").partition(".")[0]
        raise ImportError(f'this needs {library}: run pip install ".[io]" in a clone of jaxunfold') from error


@contextlib.contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Put the file's name on every complaint, including those of the library that parses it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text; save a table as CSV in UTF-8") from None
    except (ImportError, Warning):
        raise
    except Exception as error:  # on a damaged file the libraries raise errors of every type
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{source} cannot be read as {kind}: {cause}") from error


def check_target(path: FilePath) -> Path:
    """The file that writing to `path` would replace."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is a folder or a device, not a file")
    return target


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds."""
    target = check_target(path)
    draft = target.with_name(f".{os.urandom(6).hex()}{target.suffix}")
    try:
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
