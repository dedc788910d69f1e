"""Prints the speed ratios: `python -m benchmarks [NAME ...]`, on a machine that is otherwise idle."""

import argparse
import os
import platform

# Child processes need their share of a GPU too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import batches, fits, flux_points, nuisances, sampling, scale, shapes, unbinned, waits
from jaxunfold.solver.threads import cores

BENCHMARKS = [
    fits.scans,
    fits.funfolding_scan,
    fits.single_fits,
    fits.toys,
    fits.default_unfolding,
    fits.default_toys,
    fits.nuisance_fit,
    fits.valley_fit,
    fits.spline_scans,
    fits.gaussian_scan,
    fits.response_gradient,
    batches.light_curve,
    batches.sums_of_penalties,
    batches.best_of_a_scan,
    flux_points.magic_flux_points,
    sampling.stock_blackjax,
    sampling.funfolding_sampling,
    sampling.nuisance_sampling,
    nuisances.many_variations,
    nuisances.pyhf_fits,
    nuisances.thousand_nuisances,
    shapes.further_binnings,
    shapes.padding_cost,
    shapes.first_gradient,
    waits.start_up,
    scale.events,
    unbinned.unbinned,
    scale.million_fits,
    scale.two_devices,
    scale.large_problem,
]


def main():
    known = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; all by default")
    names = parser.parse_args().names or list(known)
    if unknown := set(names) - set(known):
        parser.error(f"no benchmark {', '.join(unknown)}")
    print(f"{jax.devices()[0].device_kind}, {cores()} cores, jax {jax.__version__}, Python {platform.python_version()}")
    print(f"{'work | compared with':<68} {'jaxunfold':>10} {'other':>10} {'ratio':>10}  target")
    for name in names:
        try:
            for row in known[name]():
                print(row, flush=True)
        except ModuleNotFoundError as error:
            print(f"{name}: skipped, since {error.name} is not installed")


main()
