"""The command line of `python -m fit.serving`."""

import argparse
from pathlib import Path

from fit.serving import main

parser = argparse.ArgumentParser(prog="python -m fit.serving", description="Refit the constants of serving estimates.")
parser.add_argument("data", type=Path, help="the folder of measurements")
main(parser.parse_args().data)
