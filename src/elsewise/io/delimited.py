"""Delimited text. pandas parses it; the code here finds the layout, and names what goes wrong."""

import contextlib
import csv
import gzip
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import clevercsv
import pandas as pd

from elsewise.errors import InputError
from elsewise.io.cells import CellReader
from elsewise.io.table_layout import LINES_TO_SNIFF, Header, is_blank, stripped

_SAMPLE_LINES, _SNIFFED_CHARACTERS = 300, 4000
# pandas' exact parser takes three times as long as its usual one, which can miss the 17th digit.
_MAX_EXACT_BYTES = 2**24
_USUAL_BLANKS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>", "null", "NULL", "?"]


class DelimitedFile:
    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.encoding = path, encoding

    def columns(self, reader: CellReader, as_text: bool) -> dict[str, pd.Series]:
        """Plain numbers are parsed. Every other column is a Categorical of its text."""
        try:
            self.separator = self._sniffed_separator()
            return self._columns(reader, as_text)
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"{self.path.name} cannot be read as {self.encoding.removesuffix('-sig')} text. "
                "Save it as UTF-8, or name its encoding with encoding= (--encoding), such as "
                "cp1252 or utf-16."
            ) from error

    def _columns(self, reader: CellReader, as_text: bool) -> dict[str, pd.Series]:
        top = dict(islice((line for line in self._lines() if not is_blank(line[1])), _SAMPLE_LINES))
        self.header = header = Header.among(self.path, top)
        sample, reader.point_is_usual = header.text_columns(top), self.separator != ";"
        reader.note_decimal_mark(dict(zip(header.names, sample.values(), strict=True)))
        plain = {
            place
            for place, column in sample.items()
            if not as_text and reader.is_plain(header.names[place], column)
        }
        try:
            columns = self._parsed(reader, plain)
        except pd.errors.ParserError:
            self._blank_lines()
            columns = self._parsed(reader, plain, usecols=list(sample))
        # Cells further down may not be plain after all.
        numeric = "iuf" if reader.mark else "iu"
        if again := [place for place in plain if columns[place].dtype.kind not in numeric]:
            columns |= self._parsed(reader, set(), usecols=again)
        # pandas fills a short line with NaN, and says nothing.
        if columns[header.needed_cells - 1].hasnans and (blank := self._blank_lines()):
            for place, column in columns.items():
                columns[place] = column = column.drop(blank, errors="ignore")
                is_whole = (
                    place in plain
                    and sample[place].dropna().astype(str).str.lstrip("+-").str.isdigit().all()
                )
                if is_whole and column.dtype.kind == "f" and (column % 1 == 0).all():
                    columns[place] = column.astype("int64")
        return header.named(columns)

    def _parsed(self, reader: CellReader, plain: set[int], **options: Any) -> dict[int, pd.Series]:
        places, is_small = (
            range(len(self.header.names)),
            self.path.stat().st_size < _MAX_EXACT_BYTES,
        )
        blanks = [word for word in _USUAL_BLANKS if word not in reader.not_missing]
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                self.path,
                sep=self.separator,
                encoding=self.encoding,
                compression="gzip" if self.path.suffix.lower() == ".gz" else None,
                skiprows=self.header.line,
                names=places,
                index_col=False,
                dtype={place: "category" for place in places if place not in plain},
                na_values={place: [*blanks, *map(str, reader.missing)] for place in plain},
                keep_default_na=False,
                decimal=reader.mark or ".",
                float_precision="round_trip" if is_small else None,
                skipinitialspace=True,
                skip_blank_lines=False,
                **options,
            )
        frame.index += self.header.line + 1
        return {place: own if place in plain else stripped(own) for place, own in frame.items()}

    def _blank_lines(self) -> list[int]:
        """Their numbers. It refuses a line with too few cells or too many."""
        separators, filler = (
            range(self.header.needed_cells - 1, len(self.header.names)),
            f"{self.separator} \r\n",
        )
        with self._open() as file:
            body = islice(file, self.header.line, None)
            if all(
                line.count(self.separator) in separators and line.lstrip(filler) and '"' not in line
                for line in body
            ):
                return []
        blank = []
        for number, row in islice(self._lines(), self.header.line, None):
            if is_blank(row):
                blank.append(number)
            else:
                self.header.check_row(number, row)
        return blank

    def _lines(self) -> Iterator[tuple[int, list[str]]]:
        """A line break within quotes starts no new line."""
        with self._open() as file:
            # An unclosed quote swallows this marker, which is how it shows.
            text = (line for part in (file, ["\n", "\0"]) for line in part)
            rows = csv.reader(text, delimiter=self.separator, skipinitialspace=True)
            number = 1
            # The csv module's only error here is a cell that has grown past its limit.
            with contextlib.suppress(csv.Error):
                for row in rows:
                    if row == ["\0"]:
                        return
                    if row and row[-1].endswith("\0"):
                        break
                    yield number, row
                    number += 1
        raise InputError(
            f"{self.path.name}, line {number} opens a quote that is never closed. Close it, or "
            "remove it."
        )

    def _sniffed_separator(self) -> str:
        with self._open() as file:
            lines = list(islice(filter(str.strip, file), LINES_TO_SNIFF))
        if any("\0" in line for line in lines):
            raise InputError(
                f"{self.path.name} holds NUL bytes. Save it as UTF-8 text, or name its encoding "
                "with encoding= (--encoding), such as utf-16."
            )
        while len(lines) > 10 and sum(map(len, lines)) > _SNIFFED_CHARACTERS:
            lines.pop()
        sample = "\n".join(line.rstrip("\r\n") for line in lines)
        dialect = clevercsv.Sniffer().sniff(sample, delimiters=[",", ";", "\t", "|"])
        return (dialect and dialect.delimiter) or ","

    def _open(self) -> TextIO:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, "rt", encoding=self.encoding, newline="")
