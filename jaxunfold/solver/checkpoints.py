"""Finished chunks of a long job, kept on disk."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import jax
import numpy as np

from jaxunfold._core import InputError

Chunk = TypeVar("Chunk")


class Checkpoints(Generic[Chunk]):
    """A file for each chunk, named after the program and its inputs, so that no other job can use it."""

    def __init__(self, folder: str | os.PathLike, program: jax.stages.Lowered, inputs: object):
        digest = hashlib.sha256(program.as_text().encode())
        for leaf in jax.tree.leaves(inputs):
            digest.update(np.asarray(leaf).tobytes())
        self.folder = Path(folder) / digest.hexdigest()[:24]
        self.structure = jax.tree.structure(program.out_info)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"checkpoint must be a folder that can be written: {error}") from None
        # Listed once, before any work, so that all hosts agree on what is left to do.
        self.finished = {path.name for path in self.folder.glob("*.npz")}

    def around(self, compute: Callable[[int], Chunk]) -> Callable[[int], Chunk]:
        def resumed(start: int) -> Chunk:
            path = self.folder / f"{start}.npz"
            if path.name in self.finished:
                return self._read(path)
            chunk = compute(start)
            if jax.process_index() == 0:
                draft = path.with_suffix(f".{os.getpid()}.part")
                with draft.open("wb") as file:
                    np.savez(file, *jax.tree.leaves(chunk))
                draft.replace(path)
            return chunk

        return resumed

    def _read(self, path: Path) -> Chunk:
        try:
            with np.load(path) as stored:
                return jax.tree.unflatten(self.structure, [stored[name] for name in stored.files])
        except Exception as error:
            raise InputError(f"the checkpoint {path} is damaged: delete it, and run again ({error})") from None
