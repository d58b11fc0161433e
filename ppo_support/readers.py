"""Rows of text, JSONL, JSON, CSV and Parquet files and hub data sets, each with its place for messages."""

import csv
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ppo_support.errors import UserError, explained, require

Rows = Iterator[tuple[str, Any]]  # ("file.csv, line 3", the row)


def read_rows(source: str, field: str) -> Rows:
    """`field` is a column that the rows should have."""
    suffix = Path(source).suffix.lower()
    if suffix in READERS:
        return READERS[suffix](source, field)
    if Path(source).is_file() and suffix != ".parquet":
        raise UserError(f"{source}: the name must end in one of {' '.join(READERS)} .parquet")
    return read_dataset(source)


def read_lines(path: str) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())


def parse_json(text: str, path: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg})") from error


def read_text(path: str, field: str) -> Rows:
    return ((f"{path}, line {number}", line.strip()) for number, line in numbered_lines(path))


def read_jsonl(path: str, field: str) -> Rows:
    return (
        (f"{path}, line {number}", parse_json(line, path, number)) for number, line in numbered_lines(path)
    )


def read_json(path: str, field: str) -> Rows:
    rows = parse_json("".join(read_lines(path)), path)
    if not isinstance(rows, list):
        raise UserError(f"{path} must hold a list of rows")
    return ((f"{path}, item {number}", row) for number, row in enumerate(rows, 1))


def read_csv(path: str, field: str) -> Rows:
    """The delimiter is the one that sets `field` apart in the header. A lone column has none."""
    csv.field_size_limit(2**31 - 1)
    lines = list(itertools.islice((line for line in read_lines(path) if line.strip(",;\t \n")), 1))
    headers = {
        mark: next(csv.reader(lines, delimiter=mark, skipinitialspace=True), []) for mark in "\x1f,;\t"
    }
    matching = (mark for mark, names in headers.items() if find_column(names, field))
    delimiter = next(matching, max(headers, key=lambda mark: len(headers[mark])))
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
            if in_body:
                yield where, {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}
            in_body = True
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: a quote is out of place ({error})") from error


def read_dataset(source: str) -> Rows:
    datasets = require("datasets")
    with explained(f"cannot read {source} as a file or a data set"):
        if source.lower().endswith(".parquet"):
            rows = datasets.Dataset.from_parquet(source)
        else:
            name, config, split = [*source.split(":"), "", ""][:3]
            rows = datasets.load_dataset(name, config or None, split=split or "train")
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows.to_list(), 1))


def find_column(names: Any, field: str) -> str | None:
    """The exact name if it is there, else one that differs in letter case or outer spaces."""
    if field in names:
        return field
    return next((name for name in names if name.strip().lower() == field.lower()), None)


READERS = {".txt": read_text, ".jsonl": read_jsonl, ".json": read_json, ".csv": read_csv, ".tsv": read_csv}
