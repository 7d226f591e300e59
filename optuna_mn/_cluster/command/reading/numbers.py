"""The ways in which programs spell a number."""

from __future__ import annotations

import re

NUMBER = r"""
    [-+]?
    (?: (?: [1-9]\d{0,2} (?:,\d{3})+ (?:\.\d+)?     # 12,345.6
          | (?: \d+\.\d* | \.\d+ | \d+(?!,\d) )     # A decimal comma must not read as a whole part.
            (?: [eEdD][-+]?\d+ )?                   # Fortran writes D.
        ) (?!\.?\d)
      | (?i: nan | inf(?:inity)? ) (?!\w)
    )
"""


def to_number(text: str) -> float | None:
    text = text.strip()
    if not re.fullmatch(NUMBER, text, re.VERBOSE):
        return None
    return float(text.replace(",", "").lower().replace("d", "e"))
