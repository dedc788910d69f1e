"""Every name of the reference has its arguments and an example, and the example gives what it shows."""

import doctest
import functools
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import jaxunfold as ju

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"


def entries():
    """Each function and class of the reference, and the members that it lists, by name."""
    pages = "\n".join(path.read_text("utf-8") for path in sorted(REFERENCE.glob("*.md")))
    for name, members in re.findall(r"^::: (\S+)(?:\n +options:\n +members: \[(.*)\])?", pages, re.MULTILINE):
        if not inspect.ismodule(pkgutil.resolve_name(name)):
            yield name
        yield from (f"{name}.{member}" for member in re.findall(r"\w+", members))


@functools.cache
def callable_or_none(name):
    """A field has no value on its class, and a property takes no arguments."""
    owner, _, last = name.rpartition(".")
    found = getattr(pkgutil.resolve_name(owner), last, None)
    return found if callable(found) else None


NAMES = [name for name in entries() if callable_or_none(name)]


@pytest.mark.parametrize("name", NAMES)
def test_a_docstring_has_its_arguments_and_a_right_example(name, tmp_path, monkeypatch):
    found = callable_or_none(name)
    text = inspect.getdoc(found)
    arguments = text
    if inspect.isclass(found):
        arguments += inspect.getdoc(found.__init__) or ""
    # What the package makes for itself, such as a result, lists attributes in place of arguments.
    if not inspect.isclass(found) or not (issubclass(found, Exception) or "Attributes:" in text):
        described = re.findall(r"^ +\**(\w+): ", arguments, re.MULTILINE)
        assert set(inspect.signature(found).parameters) - {"self", "cls"} <= set(described)

    monkeypatch.chdir(tmp_path)
    examples = doctest.DocTestParser().get_doctest(text, {"ju": ju, "np": np, "__name__": "__main__"}, name, None, 0)
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(examples)
    assert outcome.attempted and not outcome.failed
