"""The `jaxunfold` command."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Sequence

from jaxunfold._core import InputError
from jaxunfold.cli.arguments import make_parser

FAILED_FIT = 1
BAD_INPUT = 2  # as argparse exits
INTERRUPTED = 130  # 128 + SIGINT, as shells report it

_KEYWORD = re.compile(r"\b(decimal|header|index|true_axis|entries|background|arf)=(?:'([^']+)'|(True|False))")
_SWITCHES = {"background=False": "--no-bkg", "arf=False": "--arf none"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the program's own, and return its exit status."""
    options = make_parser().parse_args(argv)
    import matplotlib

    from jaxunfold.cli import commands, run

    matplotlib.use("Agg")
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *details, **more: _say("warning", message)
        try:
            {"example": commands.example, "unfold": commands.unfold, "run": run.run}[options.command](options)
        except (commands.FailedFit, InputError, ImportError, OSError) as error:
            _say("error", error)
            return FAILED_FIT if isinstance(error, commands.FailedFit) else BAD_INPUT
        except KeyboardInterrupt:
            _say("error", "interrupted")
            return INTERRUPTED
    return 0


def _say(kind: str, message: object) -> None:
    print(f"jaxunfold: {kind}: {_KEYWORD.sub(_as_option, ' '.join(str(message).split()))}", file=sys.stderr)


def _as_option(keyword: re.Match[str]) -> str:
    """The readers' advice names Python keywords; here they are options."""
    if keyword[0] in _SWITCHES:
        return _SWITCHES[keyword[0]]
    name, value, switch = keyword.groups()
    return f"--{name.replace('_', '-')} {value}" if value else f"--{'no-' * (switch == 'False')}{name}"
