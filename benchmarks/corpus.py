"""The public data sets that the whole-model benchmarks read, from one folder."""

import csv
import json
import re
from pathlib import Path

FILES = {
    "sst2_train_3000.tsv": "rows of GLUE's SST-2 train set, to calibrate",
    "sst2_dev.tsv": "GLUE's SST-2 dev set",
    "wikitext2_raw_valid.txt": "WikiText-2 raw, validation, to calibrate",
    "wikitext2_raw_test.txt": "WikiText-2 raw, test",
    "xquad.en.json": "XQuAD in English",
}
_PASSAGE_CHARACTERS = 200


class Corpus:
    def __init__(self, folder):
        self.folder = Path(folder)
        if missing := [f"{name} ({what})" for name, what in FILES.items() if not (self.folder / name).is_file()]:
            raise SystemExit(f"{self.folder} lacks {'; '.join(missing)}. See docs/benchmarks.md")

    def rows(self, *, calibration=False):
        with (self.folder / ("sst2_train_3000.tsv" if calibration else "sst2_dev.tsv")).open(encoding="utf-8") as file:
            return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    def sentences(self, *, calibration=False):
        return [row["sentence"] for row in self.rows(calibration=calibration)]

    def articles(self, *, calibration=False):
        articles = json.loads((self.folder / "xquad.en.json").read_text(encoding="utf-8"))["data"]
        return articles[:24] if calibration else articles[24:]

    def questions(self):
        """Each with its context."""
        paragraphs = [paragraph for article in self.articles() for paragraph in article["paragraphs"]]
        return [(paragraph["context"], question) for paragraph in paragraphs for question in paragraph["qas"]]

    def encyclopedia_sentences(self, *, calibration=False):
        contexts = [
            each["context"] for article in self.articles(calibration=calibration) for each in article["paragraphs"]
        ]
        return [
            " ".join(part.split()) for context in contexts for part in re.split(r"(?<=[a-z]{2}\.) (?=[A-Z])", context)
        ]

    def running_text(self, *, calibration=False):
        return (self.folder / f"wikitext2_raw_{'valid' if calibration else 'test'}.txt").read_text(encoding="utf-8")

    def passages(self, *, calibration=False):
        lines = self.running_text(calibration=calibration).splitlines()
        return [line.strip() for line in lines if len(line) >= _PASSAGE_CHARACTERS]

    def more_sentences(self):
        """Of WikiText's calibration file, which writes a hyphen as "@-@" and puts a space before a full stop."""
        text = re.sub(r" @(.)@ ", r"\1", "\n".join(self.passages(calibration=True)))
        return re.split(r"(?<= \.) (?=[A-Z])|\n", text)
