"""Answer a question from your own passages, with three small models in one process.

    python examples/answer_questions.py round models
    python examples/answer_questions.py ask models examples/questions.csv "Which countries do you deliver to?"

`round` is run once, and writes the three models as rounded folders. `ask` finds the nearest passages with an embedder,
picks the best of them with a reranker, and has a language model answer from it.
"""

import argparse
import csv
from pathlib import Path

import torch
from transformers import AutoTokenizer

import headwise as hw

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANDIDATES = 8


def round_models(folder: Path) -> None:
    hw.save(hw.load(EMBEDDER, precision="int8", library="sentence-transformers"), folder / "embedder")
    hw.save(hw.load(RERANKER, precision="int8", library="sentence-transformers"), folder / "reranker")
    hw.save(hw.load(WRITER, precision="int8"), folder / "writer")


class Service:
    def __init__(self, folder: Path, passages: list[str]) -> None:
        self.embedder, self.reranker = hw.load(folder / "embedder"), hw.load(folder / "reranker")
        self.writer, self.tokenizer = hw.load(folder / "writer"), AutoTokenizer.from_pretrained(folder / "writer")
        self.passages, self.vectors = passages, self.embedder.encode_document(passages)

    def search(self, question: str) -> str:
        scores = self.embedder.similarity(self.embedder.encode_query([question]), self.vectors)[0]
        nearest = [self.passages[index] for index in scores.argsort(descending=True)[:CANDIDATES]]
        return nearest[self.reranker.rank(question, nearest)[0]["corpus_id"]]

    @torch.no_grad()
    def answer(self, question: str, passage: str) -> str:
        prompt = f"Context: {passage}\n\nQuestion: {question}\nAnswer briefly from the context."
        chat = [{"role": "user", "content": prompt}]
        inputs = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = self.writer.generate(**inputs, max_new_tokens=48, do_sample=False)
        return self.tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("round").add_argument("folder", type=Path)
    ask = commands.add_parser("ask")
    ask.add_argument("folder", type=Path)
    ask.add_argument("passages", type=Path, help='a CSV file with a column "passage"')
    ask.add_argument("question")
    arguments = parser.parse_args()
    if arguments.command == "round":
        round_models(arguments.folder)
        return
    with arguments.passages.open(encoding="utf-8-sig", newline="") as file:
        service = Service(arguments.folder, [row["passage"] for row in csv.DictReader(file)])
    passage = service.search(arguments.question)
    print(f"Passage: {passage}\nAnswer: {service.answer(arguments.question, passage)}")


if __name__ == "__main__":
    main()
