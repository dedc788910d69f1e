"""The base of the package's frozen classes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import equinox as eqx


class Pytree(eqx.Module):
    """An equinox module whose methods stay plain methods. Making pytrees of them slows every attribute lookup."""

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__
