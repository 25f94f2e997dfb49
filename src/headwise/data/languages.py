"""Columns that are named for their language."""

import re
from collections.abc import Iterable
from typing import Any

FIELD = "translation"  # where the `datasets` library keeps a text in each language

# The ISO 639-1 code, that of ISO 639-3, and the English name.
_LANGUAGES = """
ar ara Arabic, bg bul Bulgarian, bn ben Bengali, ca cat Catalan, cs ces Czech, da dan Danish, de deu German,
el ell Greek, en eng English, es spa Spanish, et est Estonian, fa fas Persian, fi fin Finnish, fr fra French,
he heb Hebrew, hi hin Hindi, hr hrv Croatian, hu hun Hungarian, id ind Indonesian, it ita Italian, ja jpn Japanese,
ko kor Korean, lt lit Lithuanian, lv lav Latvian, nl nld Dutch, no nor Norwegian, pl pol Polish, pt por Portuguese,
ro ron Romanian, ru rus Russian, sk slk Slovak, sl slv Slovenian, sr srp Serbian, sv swe Swedish, sw swa Swahili,
ta tam Tamil, th tha Thai, tr tur Turkish, uk ukr Ukrainian, ur urd Urdu, vi vie Vietnamese, zh zho Chinese
"""
_NAMES = {spelling.lower(): row.split()[-1] for row in _LANGUAGES.split(",") for spelling in row.split()}
_ALSO_WORDS = {"id", "no", "cat", "ind"}  # which head other columns far more often


def language_named(name: str) -> str | None:
    """In English, from a code or a name, with any region or script: "de", "de_CH", "deu_Latn", "__de__", "German"."""
    found = re.fullmatch(r"_*([A-Za-z]+)([-_]([A-Za-z]{2}|[A-Z][a-z]{3}))?_*", name.strip())
    return found and _NAMES.get(found[1].lower())


def language_columns(names: Iterable[str]) -> tuple[str, ...]:
    """If there are at least two."""
    found = tuple(name for name in names if language_named(name) and name.lower() not in _ALSO_WORDS)
    return found if len(found) > 1 else ()


def nested_languages(row: dict[str, Any]) -> dict[str, Any]:
    return row[FIELD] if isinstance(row.get(FIELD), dict) else {}
