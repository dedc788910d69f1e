"""The command's options and help."""

from __future__ import annotations

import argparse
import math
from typing import NoReturn

from jaxunfold import __version__

_UNFOLD = """\
Unfold measured counts, print the spectrum with its errors and 95% upper limits, and save the
result and a plot. Give one of the three kinds of input below.

FILE is text (CSV and the like), .npy, .npz, Parquet, HDF5 or ROOT. FILE:NAME picks a column,
array, dataset, histogram or tree in it. BINS is a list of edges (0,1,3,7), lin:LOW:HIGH:N or
log:LOW:HIGH:N for N bins, or a FILE of edges."""

_EXAMPLES = """\
examples:
  jaxunfold unfold --response matrix.csv --true-axis columns --counts counts.csv
  jaxunfold unfold --response mc.root:migrations --true-axis x --generated mc.root:truth \\
      --counts data.root:energy --output result.root --validate checks.html
  jaxunfold unfold --simulation mc.parquet --measured data.parquet --true energy --reco charge \\
      --true-bins log:100:1e5:9 --reco-bins log:10:1e5:40 --weight weight
  jaxunfold unfold --pha run1.fits --pha run2.fits --energy-range 0.4 30 --energy-unit TeV \\
      --bins log:0.5:20:7 --output flux_points.fits

exit status: 0 on success, 1 if the fit failed, 2 for bad input. A failed run writes nothing."""


class _Once(argparse.Action):
    """Stores a value, and refuses a second where argparse would keep the last in silence."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        value = self.const if self.nargs == 0 else values
        if vars(namespace)[self.dest] not in (None, value):
            parser.error(f"--{self.dest.replace('_', '-')} takes one value, but is given two")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxunfold: error: {message} (see {self.prog} --help)\n")


def finite_number(text: str) -> float:
    """argparse puts this name into its complaint."""
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxunfold", description="Unfold spectra that a detector has smeared.")
    parser.add_argument("--version", action="version", version=f"jaxunfold {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{example,unfold,run}")

    summary = "unfold simulated muon events, print a table and save a figure"
    example = commands.add_parser("example", help=summary, description=f"{summary.capitalize()}.")
    example.register("action", None, _Once)
    example.add_argument("--plot", metavar="FILE", help="the figure (example.png)")
    example.add_argument(
        "-o", "--output", metavar="FILE", action="append", help="also save the result: .npz, .csv or .root"
    )
    example.add_argument("--seed", type=int, metavar="N", help="of the events (0)")
    example.add_argument("--analysis", metavar="FOLDER", help="instead, write a toy analysis for jaxunfold run")

    summary = "unfold the observables of an analysis file, and write their tables, figures, checks and record"
    run = commands.add_parser("run", help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
    run.register("action", None, _Once)
    run.add_argument("analysis", metavar="FILE", help="in TOML; jaxunfold example --analysis FOLDER writes one")
    run.add_argument("--expected", action="store_true", help="unfold the simulation's counts, and never open the data")
    run.add_argument("-o", "--output", metavar="FOLDER", help="in place of the file's; one that exists is kept")

    unfold = commands.add_parser(
        "unfold",
        help="unfold your own files",
        usage="%(prog)s (--response FILE --counts FILE | --simulation FILE --measured FILE | --pha FILE) ...",
        description=_UNFOLD,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    unfold.register("action", None, _Once)
    _add_inputs(unfold)
    _add_settings(unfold)
    return parser


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a response and counts").add_argument
    add("--response", metavar="FILE", help="a matrix, a 2-D histogram, or a response saved by jaxunfold")
    add("--true-axis", choices=("rows", "columns", "x", "y"), help="where its true bins lie; never guessed")
    add(
        "--entries",
        choices=("probabilities", "events", "units"),
        help="what its cells hold (default: probabilities in a matrix, events in a histogram)",
    )
    add("--counts", metavar="FILE", help="measured counts per reco bin")

    add = parser.add_argument_group("event tables").add_argument
    add("--simulation", metavar="FILE", help="simulated events")
    add("--measured", metavar="FILE", help="measured events (or give --counts)")
    add("--true", metavar="COLUMN", action="append", help="the true quantity; repeat for more axes")
    add("--reco", metavar="COLUMN", action="append", help="the observable in both tables; may be repeated")
    add("--weight", metavar="COLUMN", help="weights of the simulated events")
    add("--detected", metavar="COLUMN", help="true or 1 for the simulated events that were detected")
    add("--measured-weight", metavar="COLUMN", help="weights of the measured events")

    add = parser.add_argument_group("OGIP spectra, reported as flux points (dN/dE)").add_argument
    add(
        "--pha",
        metavar="FILE",
        action="append",
        help="on counts, whose header names the other files; repeat for a joint fit",
    )
    for name, content in (("arf", "effective area"), ("rmf", "redistribution"), ("bkg", "off counts")):
        add(
            f"--{name}",
            metavar="FILE",
            action="append",
            help=f"{content}, in place of the header's; once for each --pha",
        )
    add("--no-bkg", action="store_true", default=None, help="go without the off counts that the headers name")
    add(
        "--energy-range",
        metavar=("LOW", "HIGH"),
        type=float,
        nargs=2,
        action="append",
        help="use the channels inside it; once, or once for each --pha",
    )
    add("--energy-unit", metavar="UNIT", help="of that range and of the bins (keV)")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("bins").add_argument
    add("--true-bins", metavar="BINS", action="append", help="once per true axis; optional for a matrix")
    add("--reco-bins", metavar="BINS", action="append", help="once per reco axis; optional for a matrix")
    add(
        "--bins",
        metavar="BINS",
        action="append",
        help="report on these: any edges inside the true range, once per axis, or auto "
        "(default: the true bins, or auto where they are very many)",
    )

    add = parser.add_argument_group("model").add_argument
    add("--generated", metavar="FILE", help="simulated events per true bin, detected or not")
    add("--background", metavar="FILE", help="expected background per reco bin")
    add("--alpha", type=float, help="take --background as Poisson off counts, with this on/off exposure")
    add("--covariance", metavar="FILE", help="of the counts, for a Gaussian likelihood in place of Poisson")
    add(
        "--assume",
        choices=("resolved", "smooth", "falling", "nothing"),
        help="the intervals hold if the spectrum has no hidden structure finer than the resolution (the default), "
        "is smooth over many bins, never rises, or always",
    )
    add("--tau", type=float, help="in place of --assume, fit with the penalty curvature^2 / (2 TAU); inf for none")
    add("--offset", metavar="D", type=float, help="with --tau, take the curvature of log10(values + D)")

    add = parser.add_argument_group("text files that can be read in two ways").add_argument
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, . or ,")
    for name, content in (("header", "the first row holds names"), ("index", "the first column holds labels")):
        add(f"--{name}", nargs=0, const=True, help=content)
        add(f"--no-{name}", dest=name, nargs=0, const=False, help="it holds data")

    add = parser.add_argument_group("output").add_argument
    add(
        "-o",
        "--output",
        metavar="FILE",
        action="append",
        help="the result: .npz, .csv or .root, with --pha also .fits or .ecsv flux points; repeatable (unfolded.npz)",
    )
    add("--plot", metavar="FILE", help="the figure: .png, .pdf or .svg (the output's name with .png)")
    add("--power", metavar="P", type=finite_number, help="weight the figure's spectrum by x^P (2 with --pha, else 0)")
    add("--hepdata", metavar="FOLDER", help="also write a HEPData submission")
    add("--validate", metavar="FILE", help="also run closure, stress and coverage tests into an HTML page")
