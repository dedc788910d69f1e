"""The error and the warning that jaxunfold gives."""

import inspect
import warnings

# Equinox wraps methods, so its frames lie between ours and the caller's.
_NOT_THE_CALLER = ("jaxunfold.", "equinox.")


class InputError(ValueError):
    """An input cannot be used; the message names the cause."""


class UnfoldingWarning(UserWarning):
    """A result exists, but something about it needs attention."""


def warn(message: str) -> None:
    """Give an `UnfoldingWarning` that points at the caller's own line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_CALLER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UnfoldingWarning, stacklevel=level)
