"""Typesets the formulas when the site is built, so that a reader needs no script and no font from another host."""

from __future__ import annotations

import functools
import html
import re

import ziamath

# What the arithmatex extension makes of text between dollar signs.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# The font's own size. At any other, ziamath stretches the brackets around a sum out of shape.
SIZE = 1000
EM = SIZE / 1.1  # its letters are a little smaller than those of the text

ziamath.config.precision = 2


def on_page_content(content: str, **context: object) -> str:
    return FORMULA.sub(lambda found: _typeset(found[1], html.unescape(found[2]).strip()), content)


@functools.cache
def _typeset(tag: str, latex: str) -> str:
    formula = ziamath.Latex(latex, size=SIZE, inline=tag == "span", color="currentColor")
    picture = formula.svg()
    _, top, width, height = map(float, re.findall(r'viewBox="([^"]*)"', picture)[0].split())
    style = f"width:{width / EM:.2f}em;height:{height / EM:.2f}em;vertical-align:{-(top + height) / EM:.2f}em"
    picture = picture.replace("<svg ", f'<svg role="img" aria-label="{html.escape(latex)}" style="{style}" ', 1)
    return f'<{tag} class="formula">{picture}</{tag}>'
