"""The public data sets that the whole-model benchmarks read, from one folder."""

import csv
from pathlib import Path

FILES = {
    "sst2_train_3000.tsv": "rows of GLUE's SST-2 train set, to calibrate",
    "sst2_dev.tsv": "GLUE's SST-2 dev set",
    "wikitext2_raw_valid.txt": "WikiText-2 raw, validation, to calibrate",
    "wikitext2_raw_test.txt": "WikiText-2 raw, test",
}
_PASSAGE_CHARACTERS = 200


class Corpus:
    def __init__(self, folder):
        self.folder = Path(folder)
        if missing := [f"{name} ({what})" for name, what in FILES.items() if not (self.folder / name).is_file()]:
            raise SystemExit(f"{self.folder} lacks {'; '.join(missing)}. See docs/benchmarks.md")

    def sentences(self, *, calibration=False):
        with (self.folder / ("sst2_train_3000.tsv" if calibration else "sst2_dev.tsv")).open(encoding="utf-8") as file:
            return [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]

    def running_text(self, *, calibration=False):
        return (self.folder / f"wikitext2_raw_{'valid' if calibration else 'test'}.txt").read_text(encoding="utf-8")

    def passages(self, *, calibration=False):
        lines = self.running_text(calibration=calibration).splitlines()
        return [line.strip() for line in lines if len(line) >= _PASSAGE_CHARACTERS]
