"""Speech and translations from Debian's packages, read where they are installed."""

import gzip
import re
from pathlib import Path

import numpy as np
import soundfile
import soxr
from babel.messages.mofile import read_mo

RATE, SECONDS = 16_000, 30

_SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
_TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
_GERMAN = Path("/usr/share/locale/de/LC_MESSAGES")
_CATALOGUES = {"apt": "apt", "coreutils": "coreutils", "dpkg": "dpkg", "git": "git", "glib20": "libglib2.0-data"}
_CATALOGUES |= {"gtk30-properties": "libgtk-3-common", "gsettings-desktop-schemas": "gsettings-desktop-schemas"}
_PROSE = re.compile(r"[A-Z][A-Za-z,.' -]+[a-z][.?!]")
_LEAST_WORDS, _MOST_WORDS = 4, 60


def sentence_pairs():
    """English messages that are plain prose, and their German, in a fixed random order."""
    pairs = {}
    for name, package in _CATALOGUES.items():
        with _installed(_GERMAN / f"{name}.mo", package).open("rb") as file:
            singular = [message for message in read_mo(file) if not message.pluralizable]
        pairs |= {" ".join(message.id.split()): " ".join(message.string.split()) for message in singular}
    prose = [pair for pair in sorted(pairs.items()) if _PROSE.fullmatch(pair[0]) and " -" not in pair[0]]
    prose = [pair for pair in prose if _LEAST_WORDS <= len(pair[0].split()) <= _MOST_WORDS]
    return [prose[place] for place in np.random.default_rng(0).permutation(len(prose))]


def recordings():
    """Spoken sentences, joined into stretches of up to 30 seconds: each one's samples and transcript."""
    with gzip.open(_installed(_TRANSCRIPTS, "asterisk-core-sounds-en"), "rt", encoding="utf-8") as file:
        listed = re.findall(r"^([\w/-]+): ([^[<(\n]+)$", file.read(), re.MULTILINE)  # brackets describe a noise
    _installed(_SOUNDS, "asterisk-core-sounds-en-wav")
    stretches = []
    # Neighbours in the list are often nearly the same sentence.
    for place in np.random.default_rng(0).permutation(len(listed)):
        name, text = listed[place]
        if len(text.split()) >= _LEAST_WORDS and (path := _SOUNDS / f"{name}.wav").is_file():
            samples = soxr.resample(*soundfile.read(path, dtype="float32"), RATE)
            if stretches and len(stretches[-1][0]) + len(samples) <= RATE * SECONDS:
                stretches[-1] = np.concatenate([stretches[-1][0], samples]), f"{stretches[-1][1]} {text}"
            elif len(samples) <= RATE * SECONDS:
                stretches.append((samples, text))
    return stretches


def _installed(path, package):
    if not path.exists():
        raise SystemExit(f"{path} is missing: install Debian's {package}")
    return path
