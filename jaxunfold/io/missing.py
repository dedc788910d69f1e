"""What stands in, after loading, for a user's own code, which a file cannot hold."""

import contextlib
import functools
from typing import Any

import jax

from jaxunfold.errors import InputError
from jaxunfold.results.estimate import ONE_SIGMA, Estimate

# A result computes these from its model on request, so they are recorded where the model needs missing code.
_LEVELS = (ONE_SIGMA, 0.68, 0.9, 0.95, 0.9545, 0.99)
_METHODS = ("breakdown", "propagated", "summary")
_PROPERTIES = ("smearing", "smearing_offset", "effective_dof")


@jax.tree_util.register_static
class Missing:
    """A user's function or object. An object's numbers are kept; anything else raises."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.name_in_file, self.stored_fields = name, fields

    def __repr__(self) -> str:
        return f"<missing {self.name_in_file}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise _MissingError(self.name_in_file)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("name_in_file", "stored_fields"):
            raise AttributeError(name)
        if name not in self.stored_fields:
            raise _MissingError(self.name_in_file)
        return self.stored_fields[name]


class _MissingError(InputError, AttributeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"this needs your own {name!r}, and a saved file holds no code: "
            f"give it back with load(path, own={{{name!r}: ...}})"
        )


def record(result: Estimate) -> dict[str, Any]:
    """The answers of `result` that may need its model's code."""
    answers = {f"interval {level}": functools.partial(result.interval, level) for level in _LEVELS}
    answers |= {name: getattr(result, name) for name in _METHODS if hasattr(result, name)}
    answers |= {name: functools.partial(getattr, result, name) for name in _PROPERTIES}
    recorded = {}
    for name, answer in answers.items():
        with contextlib.suppress(InputError, AttributeError):  # stacks and huge fits lack some
            recorded[name] = answer()
    return recorded


def original_class(obj: Any) -> type:
    return vars(type(obj)).get("_recorded_from", type(obj))


def with_answers(result: Estimate, answers: dict[str, Any]) -> Estimate:
    """`result`, as an instance of a subclass that gives the recorded answers."""
    cls: Any = type(result)

    class Recorded(cls):
        _recorded_from = cls

        def interval(self, level: float = ONE_SIGMA) -> Any:
            return answers.get(f"interval {level}") or super().interval(level)

    for name in answers.keys() & {*_METHODS, *_PROPERTIES}:

        def answer(self: Any, name: str = name) -> Any:
            return answers[name]

        setattr(Recorded, name, answer if name in _METHODS else property(answer))
    Recorded.__name__ = cls.__name__
    recorded: Any = object.__new__(Recorded)
    vars(recorded).update(vars(result))
    return recorded
