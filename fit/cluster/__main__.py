"""The command line of `python -m fit.cluster`."""

import argparse
from pathlib import Path

from fit.cluster import main

parser = argparse.ArgumentParser(prog="python -m fit.cluster", description="Refit the constants of cluster estimates.")
parser.add_argument("data", type=Path, help="the folder of measurements")
main(parser.parse_args().data)
