"""Tables that list files, one row for each recording."""

from pathlib import Path

from sonorant.data.formats.tables.columns import column_key
from sonorant.data.formats.tables.delimited import read_table
from sonorant.data.formats.text import numbered_lines

type Row = dict[str, str]


def read_listing(path: Path, *required: str, most_bytes: int = 2**31) -> dict[int, Row]:
    """The rows that hold anything, by line number. Their keys are `column_key`s."""
    lines = [(number, line.strip('"')) for number, line in numbered_lines(path, most_bytes).items()]
    if lines and column_key(lines[0][1]) == "path" and set(required) <= {"path"}:
        # In a lone column of words, the table reader cannot tell a header from a title.
        return {number: {"path": name} for number, name in lines[1:]}
    table = read_table(path, most_bytes=most_bytes)
    for column in required:
        table.find(column)
    return table.without_blank_rows().cells.rename(columns=column_key).to_dict("index")
