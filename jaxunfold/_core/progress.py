"""A progress bar for long runs."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from tqdm import tqdm

# A bar on a shorter run would only flicker.
SECONDS_BEFORE_PROGRESS = 2.0


class Progress(contextlib.ExitStack):
    """A bar that appears once a run has gone on for a while after its first report.

    There is none without a `label`, or where the output goes to a log.
    """

    def __init__(self, label: str | None, total: int):
        super().__init__()
        self.label = label
        self.total = total
        self.began: float | None = None
        self.bar: tqdm | None = None

    def at(self, done: int) -> None:
        self.began = self.began or time.monotonic()
        if self.bar is not None:
            self.bar.update(done - self.bar.n)
        elif self.label and done < self.total and time.monotonic() - self.began > SECONDS_BEFORE_PROGRESS:
            from tqdm.auto import tqdm

            # With None, tqdm draws only in a terminal or a notebook.
            hidden = True if jax.process_index() > 0 else None
            self.bar = self.enter_context(tqdm(None, self.label, self.total, False, initial=done, disable=hidden))
