"""Rows of text, JSONL, JSON, CSV and Parquet files and hub data sets, each with its place for messages."""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ppo_support.errors import UserError, explained, require

Rows = Iterator[tuple[str, Any]]  # ("file.csv, line 3", the row)
MAX_LINE = 500_000_000  # characters; a whole .json file may be one line
MESSAGES_IN_A_CELL = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def read_rows(source: str, field: str) -> Rows:
    """`field` is a column that the rows should have."""
    suffix = Path(source.lower().removesuffix(".gz")).suffix
    if suffix in READERS:
        return READERS[suffix](source, field)
    if Path(source).is_file() and suffix != ".parquet":
        raise UserError(f"{source}: the name must end in one of {' '.join(READERS)} .parquet")
    return read_dataset(source)


def read_lines(path: str) -> Iterator[str]:
    opener: Any = gzip.open if path.lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if "\0" in line:
                    raise UserError(f"{path}, line {number} has NUL bytes, as UTF-16 does: save it as UTF-8")
                if len(line) == MAX_LINE:
                    raise UserError(f"{path}, line {number} is past the limit of {MAX_LINE:,} characters")
                yield line
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())


def parse_json(text: str, path: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        is_spread = text.rstrip().endswith(("{", "[", ","))
        hint = ". A row must be on one line, with no comma after it, or else in a .json file" * is_spread
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: not JSON ({error.msg}){hint}") from error
    except (RecursionError, ValueError) as error:
        cause = "its JSON is nested too deeply" if isinstance(error, RecursionError) else error
        raise UserError(f"{path}, line {first_line}: {cause}") from error


def read_text(path: str, field: str) -> Rows:
    return ((f"{path}, line {number}", line.strip()) for number, line in numbered_lines(path))


def read_jsonl(path: str, field: str) -> Rows:
    return (
        (f"{path}, line {number}", parse_json(line, path, number)) for number, line in numbered_lines(path)
    )


def read_json(path: str, field: str) -> Rows:
    text = "".join(read_lines(path))
    if re.match(r"\s*(\{.*\}[ \t]*(\n|$)|.*[\]\"][ \t]*\n\s*[\[\"])", text):  # a whole row on the first line
        return read_jsonl(path, field)
    rows = parse_json(text, path)
    if not isinstance(rows, list):
        raise UserError(f"{path} must hold a list of rows")
    return ((f"{path}, item {number}", row) for number, row in enumerate(rows, 1))


def read_csv(path: str, field: str) -> Rows:
    """The delimiter is the one that sets `field` apart in the header. A lone column has none."""
    csv.field_size_limit(2**31 - 1)
    lines = list(itertools.islice((line for line in read_lines(path) if line.strip(",;\t \n")), 10))
    headers, *below = [
        {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in "\x1f,;\t"}
        for line in lines or [""]
    ]
    matching = [mark for mark, names in headers.items() if find_column(names, field)]
    if not matching and any(find_column(names, field) for row in below for names in row.values()):
        raise UserError(f"{path}: the header must come first, so delete {lines[0].strip()!r:.60} above it")
    delimiter = matching[0] if matching else max(headers, key=lambda mark: len(headers[mark]))
    header = [name.strip() for name in headers[delimiter]]
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise UserError(f"{path}: the header names a column twice")

    reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    in_body, line = False, 1
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if len(cells) < len(named) or "".join(cells[len(header) :]).strip():
                raise UserError(f"{where}: {len(cells)} cells, but the header has {len(header)}")
            pieces = delimiter.join(cells).split("\n")  # the row's own lines, which may each be a row
            is_tsv = delimiter == "\t" or ".tsv" in Path(path.lower()).suffixes
            if is_tsv and pieces[1:] and all(p.count("\t") == len(header) - 1 for p in pieces if p):
                raise UserError(f"{where}: a cell starts with a quote, which joins it to the next rows")
            if in_body:
                yield (
                    where,
                    {n: read_cell(c.strip(), where) for n, c in zip(header, cells, strict=False) if n},
                )
            in_body = True
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: a quote is out of place ({error})") from error


def read_cell(text: str, where: str) -> Any:
    if not MESSAGES_IN_A_CELL.match(text):
        return text
    with explained(f"{where}: a cell holds messages, but not as JSON"):
        return json.loads(text)


def read_dataset(source: str) -> Rows:
    datasets = require("datasets")
    with explained(f"cannot read {source} as a file or a data set"):
        if source.lower().endswith(".parquet"):
            rows = datasets.Dataset.from_parquet(source)
        else:
            name, config, split = dataset_parts(source)
            rows = datasets.load_dataset(name, config or None, split=split or "train")
    return numbered_rows(source, rows.to_list())


def dataset_parts(source: str) -> list[str]:
    """name:config:split. The colons of a Windows drive and of a slice, as in train[:5], do not count."""
    drive = source[:2] if re.match(r"[A-Za-z]:[\\/]", source) else ""
    name, *rest = source[len(drive) :].split(":", 2)
    return [drive + name, *rest, "", ""][:3]


def numbered_rows(source: str, rows: Iterable[Any]) -> Rows:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def find_column(names: Any, field: str) -> str | None:
    """The exact name if it is there, else one that differs in letter case or outer spaces."""
    if field in names:
        return field
    return next((name for name in names if str(name).strip().lower() == field.strip().lower()), None)


READERS = {".txt": read_text, ".jsonl": read_jsonl, ".json": read_json, ".csv": read_csv, ".tsv": read_csv}
