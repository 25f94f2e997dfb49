import io
import json
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import torch
from PIL import Image

from headwise.checkpoints.loading import load_pretrained
from headwise.data import file_batches, folders
from headwise.data.batching import SOURCES
from headwise.data.examples import read_examples
from headwise.data.for_task import task_batches
from headwise.data.media import read_image, read_sound
from tests.data.samples import write
from tests.data.tokenizer import tokenizer_for
from tests.media import RATE, picture, saved_model, tone, write_clips, write_images
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return load_pretrained(saved_model(tmp_path_factory.mktemp("whisper"), "whisper"))


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    names = {"id2label": {0: "dog", 1: "tabby, cat"}, "label2id": {"dog": 0, "tabby, cat": 1}}
    return load_pretrained(saved_model(tmp_path_factory.mktemp("vit"), "vit", **names))


def batches(model, path, limit=100, **columns):
    return task_batches(*model, read_examples(path, medium=None, **columns), limit=limit, tokens=1)


def references(made):
    return [source.reference for batch in made for source in batch[SOURCES]]


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "error"),
    [
        ("a.wav", RATE, 2, "PCM_24", 1e-6),
        ("a.wav", 8000, 1, "PCM_16", 1e-3),
        ("a.wav", 8000, 1, "ULAW", 0.02),
        ("a.wav", 44_100, 6, "FLOAT", 1e-3),
        ("a.WAV", RATE, 1, "PCM_U8", 0.01),
        ("a.flac", 48_000, 2, "PCM_24", 1e-3),
        ("a.aiff", 22_050, 1, "PCM_16", 1e-3),
        ("a.mp3", 44_100, 2, "MPEG_LAYER_III", 0.03),
        ("a.ogg", 48_000, 1, "VORBIS", 0.03),
    ],
)
def test_a_sound_is_the_same_however_it_was_saved(name, rate, channels, subtype, error, tmp_path):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    soundfile.write(tmp_path / name, np.outer(tone(rate=rate), gains), rate, subtype)
    samples, is_cut = read_sound(tmp_path / name, RATE, 0.5)
    assert not is_cut and samples.dtype == np.float32
    np.testing.assert_allclose(samples, tone(), atol=error)
    start, is_cut = read_sound((tmp_path / name).read_bytes(), RATE, 0.25)
    assert is_cut and len(start) == RATE // 4


def _turned(image):
    (exif := Image.Exif())[0x0112] = 6  # the camera was on its side
    return image.rotate(90, expand=True), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.png", _turned),
        ("a.png", lambda image: (image.quantize(256, dither=Image.Dither.NONE), {})),
        ("a.png", lambda image: (image.convert("RGBA"), {})),
        ("a.tiff", lambda image: (image.convert("CMYK"), {})),
        ("a.webp", lambda image: (image, {"lossless": True})),
        ("a.jpg", lambda image: (image, {"format": "PNG"})),
    ],
)
def test_an_image_is_the_same_however_it_was_saved(name, change, tmp_path):
    image, options = change(picture())
    image.save(tmp_path / name, **options)
    assert np.array_equal(read_image(tmp_path / name), picture())


def test_sixteen_bits_are_scaled_and_what_is_transparent_is_white(tmp_path):
    grey = np.asarray(picture().convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert np.array_equal(read_image(tmp_path / "deep.png"), np.dstack([grey] * 3))
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "alpha.png")
    Image.new("P", (2, 2), 0).save(tmp_path / "palette.gif", transparency=0)
    assert all(np.min(read_image(tmp_path / name)) == 255 for name in ("alpha.png", "palette.gif"))


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", "file_name,transcription\nclips/0.wav,Ba be.\nclips/1.wav,Be bi bo.\n", {}),
        ("a.csv", "Spoken in March\nwhere;said\nclips\\0.wav;Ba be.\n.\\clips\\1.wav;Be bi bo.\n", {}),
        ("a.csv", "clips/0.wav,Ba be.\nclips/1.wav,Be bi bo.\n", {}),
        ("a.tsv", "client_id\tpath\tsentence\tage\nf3\t0.wav\tBa be.\t\ne1\t1.wav\tBe bi bo.\tforties\n", {}),
        ("a.csv", "label,audio,text\nx,clips/0.wav,Ba be.\ny,clips/1.wav,Be bi bo.\n", {}),
        ("a.csv", "path,text,fixed\nclips/0.wav,x,Ba be.\nclips/1.wav,y,Be bi bo.\n", {"text": "fixed"}),
        ("a.csv", "path,text\nclips/0.wav,Ba be.\nclips/1.wav,Be bi bo.\n", {"text": "path"}),
        ("a.csv", "noisy,clean,text\nx.wav,clips/0.wav,Ba be.\ny.wav,clips/1.wav,Be bi bo.\n", {"file": "clean"}),
        (
            "a.jsonl",
            '{"audio_filepath": "clips/0.wav", "duration": 0.2, "text": "Ba be."}\n'
            '{"audio_filepath": "clips/1.wav", "duration": 0.3, "text": "Be bi bo."}\n',
            {},
        ),
    ],
)
def test_tables_of_clips(name, content, columns, whisper, tmp_path):
    clean = batches(whisper, write_clips(tmp_path, 2)[0])
    made = batches(whisper, write(tmp_path, name, content), **columns)
    assert references(made) == references(clean) == ["Ba be.", "Be bi bo."]
    assert all(torch.equal(a["input_features"], b["input_features"]) for a, b in zip(made, clean, strict=True))


def test_a_clip_is_fed_as_the_processor_would_feed_it(whisper, tmp_path):
    table, [(path, text)] = write_clips(tmp_path, 1)
    table.write_text(f"path,text\n{path},{text.lower()[:-1]}\n")
    [batch], processor = batches(whisper, table), whisper.processor
    expected = processor(soundfile.read(path)[0], sampling_rate=RATE, return_tensors="pt").input_features
    torch.testing.assert_close(batch["input_features"], expected)
    assert processor.tokenizer.convert_ids_to_tokens(batch["labels"][0]) == ["Ġba", "Ġbe", "<|end|>"]


def test_no_transcript_is_judged_against_part_of_its_clip(whisper, tmp_path):
    table, rows = write_clips(tmp_path, 3)
    soundfile.write(rows[0][0], tone(1.01), RATE)
    table.write_text(table.read_text().replace(rows[2][1], ""))
    made = batches(whisper, table)
    assert references(made) == [rows[1][1]] and made.examples == 1
    assert made.notes[-2:] == [
        "clips left out because they are longer than 1 seconds: 1",
        "clips left out for want of a transcript: 1",
    ]
    made = batches(whisper, table, label="none")
    assert made.examples == 3 and made.notes[-1] == "clips cut to 1 seconds: 1"
    soundfile.write(rows[1][0], tone(2), RATE)
    with pytest.raises(ValueError, match="longer than 1 seconds: split them"):
        batches(whisper, table)


def test_class_folders_tables_and_stored_images_agree(vit, tmp_path):
    rows = write_images(folder := tmp_path / "photos", 6)
    for junk in (".DS_Store", "cat/._0.png", "cat/Thumbs.db", "__MACOSX/cat/0.png", ".cache/1.png", "dog/notes.txt"):
        (folder / junk).parent.mkdir(parents=True, exist_ok=True)
        (folder / junk).write_text("junk")
    (folder / "dog").rename(tmp_path / "elsewhere")
    (folder / "dog").symlink_to(tmp_path / "elsewhere")
    (folder / "cat/loop").symlink_to(folder)
    listed = [(str(path.relative_to(tmp_path)), path.parent.name) for path, _ in rows]
    stored = [{"image": {"bytes": path.read_bytes(), "path": None}, "label": 1 - label} for path, label in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), tmp_path / "a.parquet")
    lines = "".join(f"{name},{label}\n" for name, label in listed)
    sources = [folder, tmp_path / "a.parquet", write(tmp_path, "a.csv", "image,label\n" + lines)]
    sources.append(write(tmp_path, "headless.csv", lines))
    expected = vit.processor([Image.open(path) for path, _ in rows], return_tensors="pt").pixel_values
    for source in sources:
        made = batches(vit, source)
        assert torch.equal(torch.cat([batch["pixel_values"] for batch in made]), expected)
        assert torch.cat([batch["labels"] for batch in made]).tolist() == [1, 1, 1, 0, 0, 0]
    assert "such as 'dog/notes.txt': 1" in batches(vit, folder).notes[1]
    plain = write(tmp_path, "a.txt", "\n".join(name for name, _ in listed))
    for made in (batches(vit, folder, label="none"), batches(vit, plain)):
        assert made.examples == 6 and all("labels" not in batch for batch in made)
    write(folder, "metadata.jsonl", json.dumps({"file_name": "cat/0.png", "label": "dog"}))
    assert [batch["labels"].tolist() for batch in batches(vit, folder)] == [[0]]


def test_a_name_that_macos_spelt_with_other_characters(vit, tmp_path):
    picture().save(tmp_path / unicodedata.normalize("NFD", "café.png"))
    assert batches(vit, write(tmp_path, "a.csv", "image\ncafé.png\n")).examples == 1


def test_a_text_model_reads_the_text_beside_files(tmp_path):
    table = write(tmp_path, "a.csv", "photo,thumbnail,text,label\na.png,b.png,good,1\n,,bad,0\nc.png,d.png,fine,1\n")
    made = batches((tiny_model("bert"), tokenizer_for()), table)
    assert made.examples == 3 and made.notes[0] == "read a.csv with --text 'text' --label 'label'"


def _encoded(image, format):
    image.save(stream := io.BytesIO(), format)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"there is no file 'cat/4.png' in .*paths start at the table's folder"),
        (b"", r"cannot read .*4.png as an image"),
        (b"<html>Not found</html>", r"cannot read .*4.png as an image"),
        (_encoded(Image.new("L", (1, 500)), "PNG"), "cannot read .*over 100 times the other"),
        (_encoded(Image.new("F", (4, 4)), "TIFF"), "cannot read .*no known black or white"),
        (b"P5 20000 20000 255 ", "cannot read .*exceeds limit"),
    ],
)
def test_a_bad_image_is_named_with_its_row_though_it_is_not_drawn(content, message, vit, tmp_path):
    rows = write_images(tmp_path, 6)
    table = write(tmp_path, "a.csv", "image\n" + "".join(f"{path.relative_to(tmp_path)}\n" for path, _ in rows))
    rows[2][0].unlink() if content is None else rows[2][0].write_bytes(content)
    with pytest.raises(ValueError, match=rf"^[^:]*a.csv, line 4: {message}"):
        batches(vit, table, limit=1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b"\0\0\0\x20ftypM4A " + bytes(99)), "as sound .*WAV, FLAC, MP3"),
        (lambda path: soundfile.write(path, [], RATE), "holds no samples"),
        (lambda path: soundfile.write(path, [0.0, np.nan], RATE, "FLOAT"), "not numbers"),
        (lambda path: soundfile.write(path, [0.0], 10**9), "limit of 768,000 Hz"),
    ],
)
def test_a_bad_clip_is_named_with_its_row(damage, message, whisper, tmp_path):
    table, rows = write_clips(tmp_path, 3)
    damage(rows[1][0])
    with pytest.raises(ValueError, match=rf"clips.csv, line 3: .*1.wav.*{message}"):
        batches(whisper, table)


def test_other_mistakes(vit, whisper, tmp_path, monkeypatch):
    rows = write_images(folder := tmp_path / "photos", 4)
    for model, source, message in [
        (whisper, folder, "takes sound, and .* holds none"),
        (vit, rows[0][0], "give its folder, or a table of paths"),
        (vit, write(tmp_path, "a.csv", "text\nhello\n"), "no column holds the paths"),
        (vit, write(tmp_path, "b.csv", "left,right\na.png,b.png\n"), "choose one with --file$"),
        (vit, write(tmp_path, "c.csv", "image\nC:\\photos\\cat\\0.png\n"), "line 2: .* on this computer"),
        (vit, write(tmp_path, "d.csv", "image,label\nphotos/cat/0.png,bird\n"), "line 2: .* no class 'bird'"),
    ]:
        with pytest.raises(ValueError, match=message):
            batches(model, source)
    rows[1][0].write_bytes(rows[1][0].read_bytes()[:300])
    with pytest.raises(ValueError, match=r"photos, file 2: cannot read .*2.png"):
        batches(vit, folder)
    monkeypatch.setattr(file_batches, "MOST_BYTES", 3 * 3 * 16 * 16 * 4)
    with pytest.raises(ValueError, match="use at most 3"):
        batches(vit, folder)
    monkeypatch.setattr(folders, "MOST_FILES", 3)
    with pytest.raises(ValueError, match="limit of 3 files"):
        batches(vit, folder)
