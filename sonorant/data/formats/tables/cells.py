"""What the text of one cell is: a number, a word, a mark for missing, or the start of a comment."""

import re

MISSING = ["", "nan", "na", "n/a", "#n/a", "null", "none", "-", "?", "."]
NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+|inf(inity)?)(e[-+]?\d+)?", re.IGNORECASE)
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


def is_word(cell: str) -> bool:
    return cell.lower() not in MISSING and not NUMBER.fullmatch(cell)


def is_comment(start: str) -> bool:
    return start.startswith(("#", "sep=")) and not SPREADSHEET_ERROR.match(start)
