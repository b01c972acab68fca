"""Parses a typed list of strengths."""

import re
import unicodedata
from itertools import pairwise

from ...dcw_core.schedules.schedule import Weight
from ...dcw_core.validation import validate_value

MAX_CELLS = 16
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_PUNCTUATION_MAP = str.maketrans("−–、", "--,", "\ufeff\u200b")


def parse_strengths(text: str) -> list[float]:
    """Return the distinct strengths in `text`, in order, with 0 prepended if it is missing."""
    validate_value("strengths", text, str, max_length=1000)
    text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION_MAP).strip().strip("[]()")
    groups = [group.strip(",") for group in re.split(r"[\s;]+", text)]
    tokens = [token for group in groups for token in group.split(",") if token]
    for token in tokens:
        if not _NUMBER.fullmatch(token):
            raise ValueError(f"strengths contains {token!r}, which is not a number. Try: 0, 0.5, 1")
    for group in filter(_has_ambiguous_comma, groups):
        raise ValueError(
            f"strengths contains {group!r}, where a comma could be a decimal point or a separator. "
            "Write decimals with a point, and put a space after commas: 0, 0.5, 1"
        )
    if not tokens:
        raise ValueError("strengths is empty. Try: 0, 0.5, 1")
    values = [validate_value("strengths", float(token), Weight) + 0.0 for token in tokens]
    strengths = list(dict.fromkeys(values if 0 in values else [0.0, *values]))
    if len(strengths) > MAX_CELLS:
        raise ValueError(
            f"strengths makes {len(strengths)} cells, 0 included, and the limit is {MAX_CELLS}."
        )
    return strengths


def _has_ambiguous_comma(group: str) -> bool:
    """True for `0,5`, `0,1,5` and `0.5,1,5`. False for a sorted list such as `0,1,2`."""
    tokens = [token for token in group.split(",") if token]
    decimals = [
        after for before, after in pairwise(tokens) if "." not in before and after.isdigit()
    ]
    if "." in group:
        return any(int(token) >= 5 for token in decimals)
    values = [float(token) for token in tokens]
    ordered = sorted(set(values))
    is_pair_or_unsorted = len(values) == 2 or values not in (ordered, ordered[::-1])
    return bool(decimals) and (is_pair_or_unsorted or max(values) >= 5)
