"""Sound and image files: known by their names, and decoded as people hear and see them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headwise.support.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image

    from headwise.models.tasks import Medium

File = Path | bytes

# Some of these cannot be decoded. They are listed so that they are refused by name, and not passed over.
_SOUNDS = "wav wave flac mp3 ogg oga opus aif aiff aifc au caf sph w64 m4a aac wma amr"
_IMAGES = "jpg jpeg jpe jfif png gif bmp webp tif tiff ppm pgm pbm avif jp2 heic heif"
_MEDIA: "dict[str, Medium]" = {**dict.fromkeys(_SOUNDS.split(), "sound"), **dict.fromkeys(_IMAGES.split(), "images")}

_HIGHEST_RATE = 768_000
_BLOCK = 1 << 20  # samples, over all channels
_SHORTEST = 0.1  # seconds; a model's convolutions need about this much
_MOST_ELONGATED = 100  # processors scale the shorter side, so a sliver would grow without bound


class Clip(NamedTuple):
    samples: np.ndarray  # one channel, in float32
    is_cut: bool


def medium_named(name: object) -> "Medium | None":
    """By the suffix of a file's name."""
    stem, _, suffix = name.strip().rpartition(".") if isinstance(name, str) else ("", "", "")
    return _MEDIA.get(suffix.lower()) if stem else None


def check_file(file: File, medium: "Medium") -> None:
    """Raise unless its header is sound. This decodes nothing."""
    with _opened_image(file) if medium == "images" else _opened_sound(file):
        pass


def read_sound(file: File, rate: int, seconds: float) -> Clip:
    """Its first `seconds`, with the channels averaged, at that sampling rate."""
    with _opened_sound(file) as sound:
        own, blocks = sound.samplerate, []
        left = round(seconds * own)
        while len(block := sound.read(min(left, _BLOCK // sound.channels), "float32", always_2d=True)):
            blocks.append(block.mean(1))
            left -= len(block)
        is_cut = len(sound.read(1)) > 0
    samples = np.concatenate(blocks or [np.empty(0)])
    if not (len(samples) and np.isfinite(samples).all()):
        raise ValueError(f"{_name(file)} holds no samples, or some that are not numbers: save it again")
    if own != rate:
        samples = require("soxr", "audio").resample(samples, own, rate)
    return Clip(np.pad(samples, (0, max(0, round(_SHORTEST * rate) - len(samples)))), is_cut)


def read_image(file: File) -> "Image":
    with _opened_image(file) as image:
        return as_seen(image)


def as_seen(image: "Image") -> "Image":
    """Upright and in RGB, with white behind what is transparent."""
    images = require("PIL.Image", "transformers")
    image = require("PIL.ImageOps", "transformers").exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it to 8 bits, and not scale it
        image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened_sound(file: File) -> Iterator[Any]:
    soundfile = require("soundfile", "audio")
    try:
        with _binary(file) as stream, soundfile.SoundFile(stream) as sound:
            if sound.samplerate > _HIGHEST_RATE:
                raise ValueError(f"{_name(file)} is sampled past the limit of {_HIGHEST_RATE:,} Hz: resample it")
            if not sound.frames:
                raise ValueError(f"{_name(file)} holds no samples: save it again")
            yield sound
    except (soundfile.LibsndfileError, OSError) as error:
        cause = str(getattr(error, "error_string", None) or getattr(error, "strerror", error)).rstrip(".")
        raise ValueError(
            f"cannot read {_name(file)} as sound ({cause}): give a whole WAV, FLAC, MP3 or Ogg file"
        ) from None


@contextmanager
def _opened_image(file: File) -> Iterator["Image"]:
    images = require("PIL.Image", "transformers")
    try:
        with _binary(file) as stream, images.open(stream) as image:
            if max(image.size) > _MOST_ELONGATED * min(image.size):
                raise ValueError(f"one side is over {_MOST_ELONGATED} times the other")
            if image.mode in ("I", "F"):
                raise ValueError("its 32-bit values have no known black or white")
            yield image
    except images.UnidentifiedImageError:
        raise ValueError(f"cannot read {_name(file)} as an image: give a whole PNG or JPEG file") from None
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise ValueError(f"cannot read {_name(file)} as an image ({error}): give a whole PNG or JPEG file") from None


def _binary(file: File) -> io.BufferedIOBase:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def _name(file: File) -> str:
    return "the file stored here" if isinstance(file, bytes) else str(file)
