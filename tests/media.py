"""Tiny models of sound and images with their processors, and files for them."""

import string

import numpy as np
import soundfile
import transformers
from PIL import Image

from tests.data.tokenizer import tokenizer_for
from tests.tiny_models import VOCAB, tiny_model

RATE = 16_000
WORDS = [first + second for first in "bdgkmprs" for second in "aeiouyw"][:50]
PREFIXES = {"translation_en_to_de": {"prefix": "translate English to German: "}}


def saved_model(folder, family, **config):
    """Whisper hears one second, and writes at most 12 tokens, each a word."""
    if family == "whisper":
        config = {"max_target_positions": 12, **config}
        vocabulary = ["<|endoftext|>", "<|startoftranscript|>", "<|end|>", "Ġ", *sorted(set("".join(WORDS)))]
        words = WORDS[: (VOCAB - len(vocabulary) - 8)]
        merges = [("Ġ", first) for first in "bdgkmprs"] + [("Ġ" + word[0], word[1]) for word in words]
        vocabulary += ["".join(merge) for merge in merges]
        tokenizer = transformers.WhisperTokenizer(
            {token: number for number, token in enumerate(vocabulary)},
            merges,
            bos_token="<|startoftranscript|>",
            eos_token="<|end|>",
            additional_special_tokens=["<|notimestamps|>"],  # the pipeline takes any later token for a time
        )
        extractor = transformers.WhisperFeatureExtractor(8, chunk_length=1, hop_length=800, n_fft=1600)
        processor = transformers.WhisperProcessor(extractor, tokenizer)
    elif family == "wav2vec2":
        config = {"conv_kernel": (40, 10), "conv_stride": (40, 10), "vocab_size": 31, **config}
        letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_lowercase]
        folder.mkdir()
        (folder / "vocab.json").write_text(str({each: n for n, each in enumerate(letters)}).replace("'", '"'))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
        processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    elif family == "t5":
        config = {"task_specific_params": PREFIXES, **config}
        processor = tokenizer_for(["translate", "english", "to", "german", ":"])
    else:
        processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    tiny_model(family, **config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def tone(seconds=0.5, rate=RATE, pitch=300):
    times = np.arange(round(seconds * rate)) / rate
    return 0.4 * np.sin(2 * np.pi * pitch * times) * np.sin(np.pi * times / seconds)


def picture(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 20, 3), dtype=np.uint8))


def write_clips(folder, count):
    """The table's path, and each clip's file and transcript."""
    (folder / "clips").mkdir(parents=True)
    rows = [(f"clips/{n}.wav", " ".join(WORDS[n % 9 : n % 9 + 2 + n % 3]).capitalize() + ".") for n in range(count)]
    for number, (name, _) in enumerate(rows):
        soundfile.write(folder / name, tone(0.2 + 0.05 * (number % 4), pitch=200 + 330 * number), RATE)
    (folder / "clips.csv").write_text("path,text\n" + "".join(f"{name},{text}\n" for name, text in rows))
    return folder / "clips.csv", [(folder / name, text) for name, text in rows]


def write_images(folder, count, classes=("cat", "dog")):
    """Each image's file and class id, in a subfolder for each class."""
    rows = [(folder / classes[n % len(classes)] / f"{n}.png", n % len(classes)) for n in range(count)]
    for number, (path, _) in enumerate(rows):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(path)
    return sorted(rows)
