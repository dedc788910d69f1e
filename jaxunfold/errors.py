"""The error and the warning that jaxunfold gives."""

import inspect
import warnings

# Equinox wraps methods, so its frames lie between ours and the caller's.
_NOT_THE_CALLER = ("jaxunfold.", "equinox.")


class InputError(ValueError):
    """An input cannot be used; the message names the cause.

    It is a `ValueError`, so code that catches those catches this too.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> try:
        ...     ju.fit(ju.Model(response), [150, 150, 150])
        ... except ju.InputError as error:
        ...     print(error)
        counts must have one entry for each of the 2 bins, in shape (2,), but has shape (3,)
    """


class UnfoldingWarning(UserWarning):
    """A result exists, but something about it needs attention, such as a failed fit or a poor goodness of fit.

    It is a `UserWarning`, and points at the line of your own code that made the call. In a script that nobody watches,
    turn it into an error, so that no doubtful result is passed on.

    Examples:
        >>> import warnings
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", ju.UnfoldingWarning)
        ...     result = ju.fit(ju.Model(response), [150, 150])
    """


def warn(message: str) -> None:
    """Give an `UnfoldingWarning` that points at the caller's own line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_CALLER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UnfoldingWarning, stacklevel=level)
