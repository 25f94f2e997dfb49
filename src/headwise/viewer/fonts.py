"""Fonts for users' text in a figure."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from headwise.support.extras import require
from headwise.support.terminal import printable
from headwise.viewer.tokens import code_point

if TYPE_CHECKING:
    from matplotlib.ft2font import FT2Font


class Fonts:
    """The user's font, then whichever installed ones have the characters that it lacks."""

    def __init__(self, texts: Iterable[str]) -> None:
        manager = require("matplotlib.font_manager", "matplotlib")
        usual = manager.FontProperties()
        families = list(usual.get_family())
        self.missing = self._lacking(manager.get_font(manager.findfont(usual)), set(printable("".join(texts))) - {"\n"})
        plain = [font for font in manager.fontManager.ttflist if font.style == "normal" and font.weight == 400]
        for font in sorted(plain, key=lambda font: ("Sans" not in font.name, font.name)):
            # The Last Resort font has a placeholder for every character.
            if self.missing and "Last Resort" not in font.name and font.name not in families:
                try:
                    still_missing = self._lacking(manager.get_font(font.fname), self.missing)
                except (OSError, RuntimeError):  # removed since Matplotlib listed it
                    continue
                families += [font.name] * (still_missing != self.missing)
                self.missing = still_missing
        self.style: dict[str, Any] = {"fontfamily": families, "parse_math": False, "usetex": False}

    @staticmethod
    def _lacking(font: "FT2Font", characters: set[str]) -> set[str]:
        return {character for character in characters if not font.get_char_index(ord(character))}

    def spell(self, text: str) -> str:
        """With code points for the characters that no font has, where Matplotlib would draw empty boxes."""
        return "".join(code_point(each) if each in self.missing else each for each in printable(text))
