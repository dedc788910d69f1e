"""The error and the warning that jaxunfold gives."""

import inspect
import os
import warnings

_PACKAGE = os.path.dirname(__file__) + os.sep


class InputError(ValueError):
    """An input cannot be used; the message names the cause."""


class UnfoldingWarning(UserWarning):
    """A result exists, but something about it needs attention."""


def warn(message: str) -> None:
    """Give an `UnfoldingWarning` that points at the caller's own line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UnfoldingWarning, stacklevel=level)
