"""The memory and time that opening a language model takes: python -m benchmarks.opening --data FOLDER

Each row is a fresh process. One alone, say: --models SmolLM2-135M --rows folder --precisions int8 --only headwise
"""

import gc
import pickle
import time
from functools import partial
from pathlib import Path

import psutil
import torch
import transformers
from transformers.utils import cached_file

import headwise as hw
from benchmarks import llama
from benchmarks.corpus import Corpus
from benchmarks.decoders import Decoder, checkpoint_bytes, decoder_flags
from benchmarks.memory import in_fresh_process, peak_megabytes
from benchmarks.race import Race
from benchmarks.runtimes import cached

PEERS = ("llama.cpp",)
ROWS = ("folder", "name", "accelerate", "service")
_PROMPT = 16
_LLAMA_CONTEXT = 256  # the least that it allocates
_SEARCHERS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
_ANSWERER = "SmolLM2-135M"
_CANDIDATES, _ANSWER_TOKENS = 5, 32


def measure(decoder, race):
    options, prompt = race.options, decoder.tokens(_PROMPT)[0].tolist()
    on_torch = partial(in_fresh_process, _on_torch, decoder.config.architectures[0], prompt)
    original = Path(cached_file(decoder.source, "model.safetensors")).parent

    def run(work, precision, source, size, process):
        _read_into_page_cache(source)
        found = process()
        figures = {"Model": decoder.name, "Opened as": work, "Precision": precision, "S, MB": round(size / 1e6)}
        for name in ("Gain", "Peak", "Pickle"):
            figures[f"{name}, MB"] = f"{found[name]:,.0f} ({1e6 * found[name] / size:.2f} S)" if name in found else ""
        figures |= {"Seconds": found["seconds"], "Over stock": stock / found["seconds"] if stock else ""}
        race.add("Opening a model, and its first token", figures)
        return found["seconds"]

    stock = None
    if "stock" in options.only:
        stock = run("stock", "float32", original, checkpoint_bytes(original), partial(on_torch, _stock, original))
    for precision in options.precisions:
        if "llama.cpp" in options.only:
            path = decoder.gguf(llama.FORMATS[precision])
            run("llama.cpp", path.stem, path, path.stat().st_size, partial(in_fresh_process, _on_llama, path, prompt))
        if "headwise" not in options.only:
            continue
        size = checkpoint_bytes(folder := decoder.rounded(precision))
        if "folder" in options.rows:
            run("a rounded folder", precision, folder, size, partial(on_torch, _load, folder, None))
        if precision == "int8":  # int4 takes minutes to round, and the rounding benchmark gives its peak
            for row, work, opener in (("name", "load(precision=)", _load), ("accelerate", "keep_float=False", _drop)):
                if row in options.rows:
                    run(work, precision, original, size, partial(on_torch, opener, original, precision))


def _read_into_page_cache(source):
    """So that no contender waits for the disk."""
    for path in source.glob("*.safetensors") if source.is_dir() else [source]:
        with path.open("rb") as file:
            while file.read(2**24):
                pass


def _stock(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def _load(source, precision):
    return hw.load(source, precision=precision)


def _drop(source, precision):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    return hw.accelerate(model, precision=precision, keep_float=False)


class _Meter:
    def __init__(self):
        gc.collect()  # the imports leave a full collection nearly due, and it would fall on one contender by chance
        self.before, self.start = _megabytes(), time.perf_counter()

    def read(self):
        seconds = time.perf_counter() - self.start
        return {"seconds": seconds, "Gain": _megabytes() - self.before, "Peak": peak_megabytes() - self.before}


def _megabytes():
    return psutil.Process().memory_info().rss / 1e6


def _on_torch(architecture, prompt, opener, *arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for library, name in ((transformers, architecture), (transformers, "AutoModelForCausalLM"), (hw, "load")):
        getattr(library, name)  # both import a name's code when it is first used
    ids, meter = torch.tensor([prompt]), _Meter()
    model = opener(*arguments)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False, pad_token_id=0)
    found = meter.read()
    if opener is not _stock:
        found["Pickle"] = len(pickle.dumps(model)) / 1e6
    return found


def _on_llama(path, prompt):
    llama.library()
    meter = _Meter()
    context = llama.Context(llama.Weights(path), _LLAMA_CONTEXT)
    context.generate(prompt, 1)
    return meter.read()


def service(decoder, race):
    """An embedder finds passages, a reranker picks one, and the language model answers from it."""
    round_to = partial(in_fresh_process, _round_searcher)
    folders = [cached(race.options.cache / f"{Path(name).name}-int8", partial(round_to, name)) for name in _SEARCHERS]
    folders.append(decoder.rounded("int8"))
    paragraphs = [article["paragraphs"][0] for article in decoder.corpus.articles()]
    passages, question = [each["context"] for each in paragraphs], paragraphs[0]["qas"][0]["question"]
    found = in_fresh_process(_serve, folders, decoder.source, passages, question)
    figures = {"On disk, MB": round(sum(map(checkpoint_bytes, folders)) / 1e6)} | found
    race.add(f"Three models in int8 answer a question from {len(passages)} passages", figures)


def _round_searcher(name, folder):
    hw.save(hw.load(name, library="sentence-transformers", precision="int8"), folder)


def _serve(folders, source, passages, question):
    import sentence_transformers  # noqa: F401  (so that it counts among the imports)

    imports = _megabytes()
    embedder, reranker, model = map(hw.load, folders)
    similarities = embedder.similarity(embedder.encode(question), embedder.encode(passages))[0]
    nearest = [passages[place] for place in similarities.topk(_CANDIDATES).indices]
    passage = nearest[reranker.rank(question, nearest)[0]["corpus_id"]]
    chat = [{"role": "user", "content": f"{passage}\n\n{question}"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model.generate(**prompt, max_new_tokens=_ANSWER_TOKENS, do_sample=False)
    sizes = {"Imports": imports, "The whole process": _megabytes(), "Its peak": peak_megabytes()}
    return {f"{name}, MB": round(size) for name, size in sizes.items()}


def main():
    options = decoder_flags(__doc__, ROWS, PEERS).parse_args()
    corpus, race = Corpus(options.data), Race(options, PEERS)
    for name in options.models if options.rows != ["service"] else ():
        measure(Decoder(name, corpus, options), race)
    if "service" in options.rows and "headwise" in options.only:
        service(Decoder(_ANSWERER, corpus, options), race)


if __name__ == "__main__":
    main()
