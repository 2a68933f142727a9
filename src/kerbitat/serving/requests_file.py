"""A CSV file of the user's requests."""

import csv

from kerbitat.files import PathLike


def read_requests(path: PathLike, most: int) -> tuple[list[int], list[int]]:
    """Each request's input and output tokens."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return [int(row["input_tokens"]) for row in rows], [int(row["output_tokens"]) for row in rows]
