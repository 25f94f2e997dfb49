"""One small data set, and ways to write it."""

import csv
import io
import json

import openpyxl

ROWS = [
    ("The café was warm, and the soup was good.", "1"),
    ('She said "never again" and left.', "0"),
    ("A dull, slow film; avoid it.", "0"),
    ('"Bold" is not the word for it.', "0"),
    ("We would gladly go back.", "1"),
]

TREEBANK = """# text = The café didn't open.
1|The|the|DET|DT|_|2|det|_|_
2|café|café|NOUN|NN|_|5|nsubj|_|_
3-4|didn't|_|_|_|_|_|_|_|_
3|did|do|AUX|VBD|_|5|aux|_|_
4|n't|not|PART|RB|_|5|advmod|_|_
5|open|open|VERB|VB|_|0|root|_|SpaceAfter=No
6|.|.|PUNCT|.|_|5|punct|_|_

# text = Cats purr, 10 000 too
1|Cats|cat|NOUN|NNS|_|2|nsubj:pass|_|_
2|purr|purr|VERB|VBP|_|0|root|_|_
3|#|#|PUNCT|,|_|4|punct|_|_
4|10 000|10 000|NUM|CD|_|2|conj|_|_
4.1|purr|purr|VERB|VBP|_|_|_|2:conj|_
5|too|too|ADV|RB|_|4|orphan|_|_

""".replace("|", "\t")


def table(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows] if header else rows)
    return out.getvalue()


def glue(rows=ROWS):
    return "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)


def records(rows=ROWS):
    return [{"text": text, "label": int(label)} for text, label in rows]


def json_lines(objects=None):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in objects or records())


def workbook(sheets):
    book, out = openpyxl.Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def write(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
