"""What `prune_cache` costs in recall, and gains in memory and speed: python -m benchmarks.caches --data FOLDER

The heads are ranked once on WikiText-2's validation set, and the scores are kept with the rounded models.
"""

import copy
import json
import math
import random
import time
from functools import partial

import torch

import headwise as hw
from benchmarks.corpus import Corpus
from benchmarks.decoders import Decoder, decoder_flags
from benchmarks.race import Race, milliseconds
from benchmarks.runtimes import cached
from headwise.support.timing import best_times

ROWS = ("quality", "memory", "speed")
LENGTH, SCORED, TIMED = 2048, 500, 3000
_THINGS = ("lantern", "meadow", "engine", "island", "castle", "orchard")
_CHOICES = {"all": 1, "half": 0.5, "a fifth": 0.2}


def scores_of(decoder, precision):
    def write(path):
        model, start = decoder.ours(precision), time.perf_counter()
        batches = [{"input_ids": decoder.tokens(4096, calibration=True)}]
        scores = hw.prune_cache(model, batches, keep=0.5, tokenizer=decoder.tokenizer, eval_texts=0).scores
        print(f"Ranked {decoder.name} in {time.perf_counter() - start:.0f} s")
        path.write_text(json.dumps({str(head): score for head, score in scores.items()}))

    return json.loads(cached(decoder.folder / f"cache-scores-{precision}.json", write).read_text())


def pruned(model, keep, scores):
    hw.prune_cache(twin := copy.deepcopy(model), keep=keep, scores=scores, eval_texts=0)
    return twin


def planted(decoder, count):
    """Written out here, in words of its own, so that it does not rest on the code that it judges.

    Gives each text's tokens, where its prose ends, and the places of its answers.
    """
    chance, length = random.Random(0), min(LENGTH, decoder.config.max_position_embeddings)

    def encoded(text):
        return decoder.tokenizer(text, add_special_tokens=False)["input_ids"]

    for prose in decoder.tokens(count * length).view(count, length).tolist():
        facts = [
            (encoded(f"\nThe code for the {thing} is"), encoded(f" {chance.randrange(10**4, 10**5)}"))
            for thing in _THINGS
        ]
        prose = prose[: length - sum(2 * len(cue + answer) + 2 for cue, answer in facts)]
        for number, (cue, answer) in enumerate(facts):
            at = 40 + (len(prose) - SCORED - 40) * (len(facts) - 1 - number) // len(facts)
            prose[at:at] = cue + answer + encoded(".\n")
        end, answers = len(prose), []
        for cue, answer in chance.sample(facts, len(facts)):
            prose += cue + answer
            answers.append(slice(len(prose) - len(answer), len(prose)))
        yield torch.tensor(prose), end, answers


def at_random(model, scores, seed):
    """The heads of one key-value head share a score, and so draw the same number."""
    return pruned(model, 0.5, {head: random.Random(f"{seed} {score}").random() for head, score in scores.items()})


def quality(decoder, models, race, row, scores):
    """Recall may hang on one head, so each text gets a random half of its own."""
    texts = list(planted(decoder, race.options.texts))
    for name in (*models, "half, at random"):
        loss = recalled = 0
        for seed, (ids, end, answers) in enumerate(texts):
            model = models.get(name) or at_random(models["all"], scores, seed)
            start = end - SCORED
            logits = model(ids[None], logits_to_keep=len(ids) - start + 1).logits[0].float()  # row 0 predicts `start`
            loss += torch.nn.functional.cross_entropy(logits[:SCORED], ids[start:end]).item() / len(texts)
            guessed = torch.cat([ids[:start], logits.argmax(1)])
            recalled += sum(torch.equal(guessed[answer], ids[answer]) for answer in answers)
        figures = {"Recalled": recalled, "Of": len(texts) * len(_THINGS), "Perplexity": math.exp(loss)}
        race.add("Recall and perplexity", {**row, "Whole caches": name, **figures})


def memory(decoder, models, race, row):
    """After a prompt and one more token."""
    for name, length in (("half", TIMED), ("a fifth", 8192)):
        ids = decoder.tokens(length := min(length, decoder.config.max_position_embeddings))
        whole, less = (
            each(ids[:, -1:], cache=_prefilled(each, ids[:, :-1])).cache.nbytes
            for each in (models["all"], models[name])
        )
        figures = {"Tokens": length, "All, MB": whole / 1e6, "Pruned, MB": less / 1e6, "Times less": whole / less}
        race.add("Memory of the cache", {**row, "Whole caches": name, **figures})


def speed(decoder, models, race, row):
    ids = decoder.tokens(min(TIMED, decoder.config.max_position_embeddings))
    prompts, steps = {}, {}
    for name in _CHOICES:
        prompts[name] = partial(_prefilled, models[name], ids[:, :-1])
        steps[name] = partial(_step, models[name], ids[:, -1:], prompts[name]())
    token, prompt = best_times(steps, 3 * race.options.rounds), best_times(prompts, 2)
    for name in _CHOICES:
        figures = {"A token, ms": milliseconds(1e3 * token[name]), "Times as fast": token["all"] / token[name]}
        figures |= {"The prompt, s": prompt[name], "Its gain": prompt["all"] / prompt[name]}
        race.add(f"Speed at {ids.shape[1]:,} tokens", {**row, "Whole caches": name, **figures})


def _prefilled(model, ids):
    return model(ids, logits_to_keep=1).cache


def _step(model, token, cache):
    model(token, cache=cache)
    cache.crop(-1)


@torch.no_grad()
def main():
    parser = decoder_flags(__doc__, ROWS, ())
    parser.set_defaults(models=["SmolLM2-135M"], precisions=["int8"])
    parser.add_argument("--texts", type=int, default=8, help=f"of {LENGTH:,} tokens, each with {len(_THINGS)} numbers")
    options = parser.parse_args()
    corpus, race = Corpus(options.data), Race(options, ())
    for decoder in (Decoder(name, corpus, options) for name in options.models):
        for precision in options.precisions:
            model, scores = decoder.ours(precision), scores_of(decoder, precision)
            models = {name: pruned(model, keep, scores) for name, keep in _CHOICES.items()}
            measures = {"quality": partial(quality, scores=scores), "memory": memory, "speed": speed}
            for name in options.rows:
                measures[name](decoder, models, race, {"Model": decoder.name, "Precision": precision})


if __name__ == "__main__":
    main()
