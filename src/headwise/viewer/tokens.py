"""Readable labels for tokens, whose exact spelling is often in a tokenizer's private alphabet."""

import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from headwise.support.terminal import printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback
_BLANKS = {" ": "␣", "\n": "↵", "\t": "⇥"}
_JOINERS = "\u200c\u200d"  # part of emoji and of Persian words


def tokens_of(tokenizer: "Tokenizer", ids: list[int]) -> list[str]:
    """As the vocabulary spells them. A model may have more ids than its tokenizer has tokens."""
    return [token or f"<{id_}>" for token, id_ in zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True)]


def is_byte_level(tokenizer: "Tokenizer") -> bool | None:
    """None for a tokenizer that does not say."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return None if backend is None else "ByteLevel" in repr(backend.decoder)


def labels_of(tokens: Sequence[str], byte_level: bool | None = None) -> list[str]:
    """A label for each token. A character that is split over tokens labels each of them, as "猫 1/3"."""
    if byte_level is None:
        byte_level = _look_byte_level(tokens)
    pieces = [_bytes_of(token, byte_level) for token in tokens]
    owners = [number for number, piece in enumerate(pieces) for _ in piece]
    texts, parts = [""] * len(tokens), [""] * len(tokens)
    start = 0
    for character in b"".join(pieces).decode(errors="surrogateescape"):
        stop = start + len(character.encode(errors="surrogateescape"))
        sharers = list(dict.fromkeys(owners[start:stop]))
        for part, owner in enumerate(sharers, start=1):
            texts[owner] += character
            if len(sharers) > 1:
                parts[owner] = f" {part}/{len(sharers)}"
        start = stop
    return [visible(text) + part for text, part in zip(texts, parts, strict=True)]


def _look_byte_level(tokens: Sequence[str]) -> bool:
    """Guess at byte-level BPE from its spellings of a space, a line break or a character's UTF-8 bytes."""
    joined = "".join(tokens)
    if not set(joined) <= _BYTE_OF.keys():
        return False
    if any(token.startswith("Ġ") or set(token) == {"Ċ"} for token in tokens):
        return True
    text = _bytes_of(joined, byte_level=True).decode(errors="replace")
    return not text.isascii() and "\ufffd" not in text


def _bytes_of(token: str, byte_level: bool) -> bytes:
    if byte_level and set(token) <= _BYTE_OF.keys():
        return bytes(_BYTE_OF[character] for character in token)
    if match := _ONE_BYTE.fullmatch(token):
        return bytes.fromhex(match[1])
    return token.replace("▁", " ").encode(errors="backslashreplace")


def visible(text: str) -> str:
    """Drop the space that starts a word, and spell out invisible characters."""
    if not text.strip(" \n\t"):
        return "".join(_BLANKS[blank] for blank in text) or "∅"
    text = text.removeprefix(" ")
    return "".join(_spelled(character, alone=len(text) == 1) for character in text)


def code_point(character: str) -> str:
    return f"U+{ord(character):04X}"


def _spelled(character: str, alone: bool) -> str:
    if character in "\n\t":
        return _BLANKS[character]
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    category = unicodedata.category(character)
    if character in _JOINERS and not alone:
        return character
    if category in ("Cc", "Cf", "Zl", "Zp") or (alone and (category == "Zs" or character == "\ufe0f")):
        return code_point(character)
    return printable(character)
