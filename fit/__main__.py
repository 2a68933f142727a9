"""Refit everything that kerbitat ships, and cross-validate it: python -m fit DATA"""

import argparse
import gc
import os
import tempfile
from pathlib import Path


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fit", description="Refit and cross-validate kerbitat's models.")
    parser.add_argument("data", type=Path, help="the folder of measurements")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the folds' models, for KERBITAT_MODEL")
    parser.add_argument(
        "--without", metavar="GPU", help="only fit a model that lacks this GPU, as without.npz in --keep"
    )
    options = parser.parse_args()
    if options.without and not options.keep:
        parser.error("--without needs --keep")
    return options


def main() -> None:
    options = _parse_options()

    # Before numpy is imported and starts its threads: sums then have one order, and forking is safe.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = "1"
    from fit.refit import fit_without, refit

    gc.disable()  # millions of small objects, none in a cycle, would be searched again and again
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if options.without:
            fit_without(options.without, options.data, folder)
        else:
            refit(options.data.resolve(), folder)


if __name__ == "__main__":
    main()
