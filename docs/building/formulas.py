"""Typesets the formulas when the site is built, so that a reader needs no script and no font from another host."""

from __future__ import annotations

import functools
import html
import re

import ziamath

# What the arithmatex extension makes of text between dollar signs.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
SIZE = 20  # the formula's own units in one em of the text
TALLEST = 5  # em

ziamath.config.precision = 2


def on_page_content(content: str, **context: object) -> str:
    return FORMULA.sub(lambda found: _typeset(found[1], html.unescape(found[2]).strip()), content)


@functools.cache
def _typeset(tag: str, latex: str) -> str:
    formula = ziamath.Latex(latex, size=1.1 * SIZE, inline=tag == "span", color="currentColor")
    picture = formula.svg()
    _, top, width, height = map(float, re.findall(r'viewBox="([^"]*)"', picture)[0].split())
    if height > TALLEST * SIZE:
        raise ValueError(f"ziamath has stretched a bracket too far; use \\Big( in place of \\left( in {latex}")
    style = f"width:{width / SIZE:.2f}em;height:{height / SIZE:.2f}em;vertical-align:{-(top + height) / SIZE:.2f}em"
    picture = picture.replace("<svg ", f'<svg role="img" aria-label="{html.escape(latex)}" style="{style}" ', 1)
    return f'<{tag} class="formula">{picture}</{tag}>'
