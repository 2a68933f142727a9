"""A CSV file of the user's requests."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from kerbitat.common.wording import shown
from kerbitat.errors import InputError
from kerbitat.files import PathLike
from kerbitat.gpus.reading import CSV_DELIMITERS, CsvRow, csv_rows, is_total, read_text

MAX_BYTES = 256 << 20  # A million rows of a public trace take about 40 MB.
MOST_TOKENS = 2**24  # as for serving.input_tokens
_ROWS_ABOVE_HEADER = 50  # chosen: titles and comments
_MOST_DIGITS = 30  # chosen

# Titles are compared by their letters alone. A bare "prompt" may hold the text, so it counts only if nothing else does.
_COUNTED = r"(usage)?(n|num|numberof|total)?({side})(seq|sequence)?(tokens?|toks|(token)?(count|len|length)s?)"
_SIDES = {
    "input": ("input|prompt|context|request|prefill|in", "isl|tokens(in|input|prompt)"),
    "output": ("output|completion|generated|generation|gen|response|decode|new|out", "osl|tokens(out|output)"),
}
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's #N/A or #REF!
_GROUPED = r"[1-9]\d{{0,2}}([{marks} _'’]\d{{3}})+"
_WHOLE = re.compile(r"(?P<digits>\d+)([.,](0{0,2}|0{4,}))?")  # 1.000 could be a thousand
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?\d{1,2}")


class _Header(NamedTuple):
    cells: list[str]
    input_column: int
    output_column: int
    delimiter: str
    line: int


def read_requests(path: PathLike, most: int) -> tuple[list[int], list[int]]:
    """Each request's input and output tokens. One with none of either has failed, as traces log it, and is left out."""
    text = read_text(path, f"a CSV file of up to {most:,} requests", MAX_BYTES)
    header = _find_header(text, path)
    inputs: list[int] = []
    outputs: list[int] = []
    for count, (line, cells) in enumerate(_rows_under(header, text, path), 1):
        if count > most:
            raise InputError(f"{path} has more than {most:,} requests. Keep a sample of them.")
        try:
            if any(cells[len(header.cells) :]):
                raise InputError("It has more cells than the header. Write numbers without separators, as in 1024.")
            input_tokens = _tokens(cells, header.input_column, header)
            output_tokens = _tokens(cells, header.output_column, header)
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        if input_tokens and output_tokens:
            inputs.append(input_tokens)
            outputs.append(output_tokens)
    if not inputs:
        raise InputError(f"{path} holds no request with both input and output. Add a line for each, such as 1024,256.")
    return inputs, outputs


def _find_header(text: str, path: PathLike) -> _Header:
    for delimiter in CSV_DELIMITERS:
        try:
            for line, cells in islice(csv_rows(text, delimiter), _ROWS_ABOVE_HEADER + 1):
                inputs, outputs = _columns_of("input", cells), _columns_of("output", cells)
                if not inputs or not outputs:
                    continue
                for columns in (inputs, outputs):
                    if len(columns) > 1:
                        titles = " and ".join(shown(cells[column]) for column in columns[:2])
                        raise InputError(f"{path}, line {line}: {titles} could both be the lengths. Rename one.")
                return _Header(cells, inputs[0], outputs[0], delimiter, line)
        except csv.Error:
            continue
    start = shown(text.lstrip().partition("\n")[0])
    raise InputError(
        f"{path} has no columns for input and output tokens: it starts with {start}. "
        "Save it as CSV, with the header input_tokens,output_tokens."
    )


def _columns_of(side: str, cells: list[str]) -> list[int]:
    words, short_names = _SIDES[side]
    titles = [re.sub("[^a-z]", "", unicodedata.normalize("NFKC", cell).lower()) for cell in cells]
    for pattern in (f"{_COUNTED.format(side=words)}|{short_names}", side, words):
        if columns := [column for column, title in enumerate(titles) if re.fullmatch(pattern, title)]:
            return columns
    return []


def _rows_under(header: _Header, text: str, path: PathLike) -> Iterator[CsvRow]:
    """Without comments, sums, and the headers that joined files repeat."""
    line = 0
    try:
        for line, cells in csv_rows(text, header.delimiter, strict=True):
            if line > header.line and cells != header.cells and not (_COMMENT.match(cells[0]) or is_total(cells[0])):
                yield line, cells
    except csv.Error as error:
        raise InputError(
            f"{path} is not valid CSV after line {line}: {error}. Close the quote there, or remove columns of text."
        ) from None


def _tokens(cells: list[str], column: int, header: _Header) -> int:
    text = cells[column] if column < len(cells) else ""
    count = _whole_number(text, header.delimiter) if len(text) <= _MOST_DIGITS else None
    if count is None or count > MOST_TOKENS:
        raise InputError(
            f"{shown(header.cells[column])} is {shown(text) if text else 'empty'}. "
            f"Give a whole number of tokens up to {MOST_TOKENS:,}, written as in 1024, or delete the line."
        )
    return count


def _whole_number(text: str, delimiter: str) -> int | None:
    if text.isdecimal():
        return int(text)
    plain = unicodedata.normalize("NFKC", text).lstrip("'=+").strip('"')
    if whole := _WHOLE.fullmatch(plain):
        return int(whole["digits"])
    # Semicolons divide the cells where a comma marks decimals, and a point thousands.
    if re.fullmatch(_GROUPED.format(marks="." if delimiter == ";" else ","), plain):
        return int(re.sub(r"\D", "", plain))
    if _SCIENTIFIC.fullmatch(plain) and float(plain).is_integer():
        return int(float(plain))
    return None
