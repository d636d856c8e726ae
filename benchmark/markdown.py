"""Markdown for every report."""

import re
from collections.abc import Sequence

MARKUP = re.compile(
    r"[\\`*\[\]<>&~$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore, unless it stands between two letters or digits
)


def literal(text: str) -> str:
    """Someone else's text on one line, so that none of it is read as Markdown or HTML."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    one_line = " ".join(printable.split())
    return MARKUP.sub(r"\\\g<0>", one_line)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], aligned: bool = False) -> str:
    """`aligned` pads the cells, for a table that is also read in a terminal."""
    lines = [[cell.replace("|", r"\|") for cell in line] for line in (titles, *rows)]
    columns = list(zip(*lines, strict=True))
    widths = [0] * len(columns)
    if aligned:
        widths = [max(len(cell) for cell in column) for column in columns]
    lines.insert(1, ["-" * max(3, width) for width in widths])
    texts = []
    for line in lines:
        cells = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        texts.append("| " + " | ".join(cells) + " |")
    return "\n".join(texts)
