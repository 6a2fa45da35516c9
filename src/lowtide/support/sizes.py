"""Parses and formats byte counts such as "1.5GiB"."""

from __future__ import annotations

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b|bytes?)?")


def parse_size(text: str) -> int | None:
    """The bytes in a size such as "512M", or None. `GB` is decimal; `GiB` and `G` are binary."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        return None
    number, prefix, suffix = match.groups()
    unit = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return int(Fraction(number) * unit)


def format_size(count: int) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.{2 if power == 3 else 1}f} {unit}"
    return f"{count} B"
