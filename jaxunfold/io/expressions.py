"""Formulas of columns, such as `w * sf` or `pt > 25 and abs(eta) < 2.5`.

Python's `ast` only parses them, and PyArrow computes them: nothing in the text can run as code.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import pyarrow
import pyarrow.compute

from jaxunfold._core import Float, InputError
from jaxunfold.io.files import nearest

Term: TypeAlias = Callable[[Mapping[str, np.ndarray]], pyarrow.Array | pyarrow.Scalar]

# Deeper formulas would exhaust the stack.
LONGEST = 600

# Each of ours, then PyArrow's name for it.
_OPERATORS = """Add:add Sub:subtract Mult:multiply Div:divide Pow:power USub:negate Not:invert And:and_kleene
Or:or_kleene Lt:less LtE:less_equal Gt:greater GtE:greater_equal Eq:equal NotEq:not_equal"""
_FUNCTIONS = """abs:abs sqrt:sqrt exp:exp log:ln log10:log10 sin:sin cos:cos tan:tan asin:asin acos:acos atan:atan
atan2:atan2 floor:floor min:min_element_wise max:max_element_wise where:if_else missing:is_null"""
OPERATORS, FUNCTIONS = (dict(re.findall(r"(\w+):(\w+)", names)) for names in (_OPERATORS, _FUNCTIONS))
# As words, the signs of ROOT and NumPy bind less tightly than comparisons. A comment is made to fail.
_WORDS = {
    "&&": " and ",
    "&": " and ",
    "||": " or ",
    "|": " or ",
    "!": " not ",
    "~": " not ",
    "\n": " ",
    "\xa0": " ",
    "#": "?",
}
# How many of their first arguments are true or false.
_FLAGS = {"invert": 1, "and_kleene": 2, "or_kleene": 2, "if_else": 1}


class Expression:
    """A function of a table that has the `columns`. What depends on a NaN is NaN, and so is a comparison with it."""

    def __init__(self, formula: str, renamed: Mapping[str, str] | None = None) -> None:
        """The `renamed` columns are read in place of those that the formula names."""
        self.renamed = renamed or {}
        self.columns: set[str] = set()
        if len(formula) > LONGEST:
            raise InputError(f"a formula has at most {LONGEST} characters, but this has {len(formula)}")
        # As words, ROOT's and NumPy's signs bind less tightly than comparisons do, which is what users mean.
        text = re.sub(r"""'.*?'|".*?"|&&?|\|\|?|!=?|[~#\n\xa0]""", lambda sign: _WORDS.get(sign[0], sign[0]), formula)
        try:
            self.term = self._term(ast.parse(text.strip(), mode="eval").body)
            self(dict.fromkeys(["", *self.columns], np.ones(1)))
        except (SyntaxError, ValueError, RecursionError, OverflowError) as error:
            raise InputError(f"{formula!r} is no formula: {getattr(error, 'msg', error)}") from None

    def __call__(self, table: Mapping[str, np.ndarray]) -> Float[np.ndarray, " event"]:
        values = self.term(table)
        if isinstance(values, pyarrow.Scalar):
            return np.full(len(next(iter(table.values()))), values.as_py(), float)
        return values.to_numpy(zero_copy_only=False)

    def keep_where(self, condition: Expression) -> None:
        """Become NaN for the events that fail a condition."""
        self.term = _applied("if_else", condition.term, self.term, lambda table: pyarrow.scalar(np.nan))
        self.columns |= condition.columns

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Constant(int(number) | float(number)):
                return lambda table: pyarrow.scalar(float(number))
            case ast.Name() | ast.Attribute() | ast.Constant(str()):
                name = ast.unparse(node).strip("'")
                self.columns.add(name := self.renamed.get(name, name))
                return lambda table: pyarrow.array(table[name], pyarrow.float64(), from_pandas=True)
            case ast.Call(ast.Name(function), arguments, []) if arguments:
                if function not in FUNCTIONS:
                    raise ValueError(f"there is no function {function!r}{nearest(function, FUNCTIONS)}")
                return _applied(FUNCTIONS[function], *map(self._term, arguments))
            case ast.UnaryOp(sign, operand):
                return _applied(_operator(sign), self._term(operand))
            case ast.BinOp(left, sign, right):
                return _applied(_operator(sign), self._term(left), self._term(right))
            case ast.BoolOp(sign, operands):
                return functools.reduce(functools.partial(_applied, _operator(sign)), map(self._term, operands))
            case ast.Compare(first, signs, others):
                terms = list(map(self._term, [first, *others]))
                tests = map(_applied, map(_operator, signs), terms, terms[1:])
                return functools.reduce(functools.partial(_applied, "and_kleene"), tests)
        raise ValueError(f"it cannot hold {ast.unparse(node)}")


def _operator(sign: ast.AST) -> str:
    if (name := type(sign).__name__) not in OPERATORS:
        raise ValueError("its operators are + - * / ** < <= > >= == != and or not")
    return OPERATORS[name]


def _applied(function: str, *terms: Term) -> Term:
    """True and false are 1 and 0, so that a selection can be a factor."""
    options = pyarrow.compute.ElementWiseAggregateOptions(skip_nulls=False) if "wise" in function else None

    def term(table: Mapping[str, np.ndarray]) -> pyarrow.Array | pyarrow.Scalar:
        values = [each(table) for each in terms]
        flags = _FLAGS.get(function, 0)
        values[:flags] = [each.cast("bool") for each in values[:flags]]
        return pyarrow.compute.call_function(function, values, options).cast("float64")

    return term
