"""Language models: generating, reading a prompt, and int8's perplexity."""

import math
from functools import cache, partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.llama import LlamaCpp
from benchmarks.race import forward_flops, relative_error

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
WINDOW = 256
_SHORT_PROMPT = 8
_CALIBRATION_WINDOWS = 4
_MOST_CHARACTERS_A_TOKEN = 8


class Decoder:
    def __init__(self, name, corpus, race):
        self.name, self.race = name, race
        self.stock = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(MODELS[name])
        self.windows = self._windows(corpus.running_text(), race.options.windows)
        calibration = self._windows(corpus.running_text(calibration=True), _CALIBRATION_WINDOWS)
        self.ours = cache(partial(race.accelerated, self.stock, calibration=[{"input_ids": w} for w in calibration]))
        self.llama = cache(partial(LlamaCpp, self.stock, race.options.cache / name))

    def generate(self):
        prompt, count = self.windows[0][:, :_SHORT_PROMPT], self.race.options.tokens
        # With no end token, every contender makes the same number.
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

        def generate(model):
            return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, _SHORT_PROMPT:]

        def shortfall(found, _):
            """How far each chosen token's logit lies under stock's best: one near tie changes all later tokens."""
            tokens = torch.as_tensor(found).view(1, count)
            logits = self.stock(torch.cat([prompt, tokens[:, :-1]], 1), logits_to_keep=count).logits
            return float((logits.amax(-1) - logits.gather(-1, tokens[..., None])[..., 0]).mean())

        makers = self._makers(generate, lambda peer: peer.generate(prompt[0].tolist(), count))
        self.race.time(self.name, f"generate {count} tokens", makers, self._flops(_SHORT_PROMPT, count), shortfall)

    def prompt(self):
        prompt, tokens = self.windows[0], self.windows[0][0].tolist()
        makers = self._makers(lambda model: model(prompt, logits_to_keep=1).logits[0], lambda peer: peer.prompt(tokens))

        def error(found, expected):  # GPT-2's logits share a large offset, which would hide any error
            found = torch.as_tensor(found)
            return relative_error(found - found.mean(), expected - expected.mean())

        self.race.time(self.name, f"a prompt of {WINDOW} tokens", makers, self._flops(WINDOW, 1), error)

    def perplexity(self):
        logits = {
            "stock": lambda window: self.stock(window).logits[0],
            "llama.cpp": lambda window: torch.from_numpy(self.llama("int8", True).all_logits(window[0].tolist())),
            "headwise": lambda window: self.ours("int8")(window).logits[0],
        }
        stock = self._perplexity(logits.pop("stock"))
        for runner in filter(logits.__contains__, self.race.options.only):
            found = self._perplexity(logits[runner])
            figures = {"Model": self.name, "Runner": runner, "Tokens": len(self.windows) * WINDOW}
            figures |= {"float32": stock, "int8": found, "Rise, %": 100 * (found / stock - 1)}
            self.race.add("Perplexity on WikiText-2", figures)

    def _perplexity(self, logits):
        losses = [torch.nn.functional.cross_entropy(logits(window)[:-1], window[0, 1:]) for window in self.windows]
        return math.exp(torch.stack(losses).mean())

    def _makers(self, on_torch, on_llama):
        return {
            "stock": lambda _: partial(on_torch, self.stock),
            "llama.cpp": lambda precision: [partial(on_llama, self.llama(precision, flash)) for flash in (False, True)],
            "headwise": lambda precision: partial(on_torch, self.ours(precision)),
        }

    def _flops(self, prompt, outputs):
        unembedding = 2 * self.stock.lm_head.weight.numel()
        return forward_flops(self.stock, [prompt + outputs - 1], causal=True) + outputs * unembedding

    def _windows(self, text, count):
        """[1, WINDOW] each, evenly spaced through the text."""
        starts = (text.index(" ", part * len(text) // count) for part in range(count))
        pieces = [text[start : start + WINDOW * _MOST_CHARACTERS_A_TOKEN] for start in starts]
        return self.tokenizer(pieces, truncation=True, max_length=WINDOW, return_tensors="pt")["input_ids"].split(1)
