"""trace_heads against a plain loop of one hooked pass a head, on GPT-2: python -m benchmarks.tracing

The prompts are eight of 15 tokens. In "one name" they part at the eleventh, and in "all names" at the second, which
leaves less to reuse.
"""

import argparse
import math
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import headwise as hw
from benchmarks.tables import PAUSE, header, machine, row

NAME = "openai-community/gpt2"
PEOPLE = ("Anna", "Tom", "Laura", "Peter", "Sarah", "Mark", "Emma", "Paul")
PROMPT = "<|endoftext|>When {} and {} went to the shop, {} gave a bag to"
ORDERS = {"one name": (0, 1, 0), "all names": (2, 3, 4)}


@torch.no_grad()
def plain_loop(model, clean, corrupt, metric):
    projections, kept, effects = [block.attn.c_proj for block in model.transformer.h], {}, {}
    hooks = [
        each.register_forward_pre_hook(lambda module, args: kept.update({module: args[0]})) for each in projections
    ]
    model(**clean, use_cache=False)
    for hook in hooks:
        hook.remove()

    def take(columns, module, args):
        merged = args[0].clone()
        merged[..., columns] = kept[module][..., columns]
        return (merged,)

    before, size = metric(model(**corrupt, use_cache=False)), model.config.n_embd // model.config.n_head
    for layer, projection in enumerate(projections):
        for head in range(model.config.n_head):
            with projection.register_forward_pre_hook(partial(take, slice(head * size, (head + 1) * size))):
                effects[f"{layer}.{head}"] = float((metric(model(**corrupt, use_cache=False)) - before).mean())
    return effects


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="one takes a minute or two for each corruption")
    parser.add_argument("--corruptions", nargs="+", choices=ORDERS, default=list(ORDERS))
    options = parser.parse_args()
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)

    def prompts(order):
        names = [[PEOPLE[(first + step) % len(PEOPLE)] for step in order] for first in range(len(PEOPLE))]
        return tokenizer([PROMPT.format(*three) for three in names], return_tensors="pt")

    def metric(output):
        logits = output.logits[:, -1]
        return logits[samples, answers] - logits[samples, answers.roll(-1)]

    clean, samples = prompts((0, 1, 1)), torch.arange(len(PEOPLE))
    answers = clean["input_ids"][:, 2]
    with torch.no_grad():
        model(**clean)  # reads the weights from disk
    print(machine())
    header("Tracing", "Corruption", "Method", "Seconds", "Over the loop", "Largest error", "Correlation")
    for corruption in options.corruptions:
        calls = {"loop": plain_loop, **{way: partial(hw.trace_heads, method=way) for way in ("patch", "gradient")}}
        best, effects = dict.fromkeys(calls, math.inf), {}
        for name, call in [*calls.items()] * options.rounds:
            time.sleep(PAUSE)
            start = time.perf_counter()
            effects[name] = torch.tensor([*call(model, clean, prompts(ORDERS[corruption]), metric).values()])
            best[name] = min(best[name], time.perf_counter() - start)
        for name, found in effects.items():
            error, both = (found - effects["loop"]).abs().max(), torch.stack([found, effects["loop"]])
            if name == "patch" and error > 1e-3:
                raise SystemExit(f"patching is off by {error}")
            ratio = best["loop"] / best[name]
            row(corruption, name, f"{best[name]:.2f}", f"{ratio:.1f}", f"{error:.1g}", f"{both.corrcoef()[0, 1]:.3f}")


if __name__ == "__main__":
    main()
