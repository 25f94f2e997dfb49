"""Feed any model a batch, unseen by whoever else is using it."""

import copy
import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.data.batching import SOURCES, Batch, Source, padded
from headwise.masks import Mask
from headwise.models.adapters.sentence import is_pipeline, network_of, run_pipeline
from headwise.models.adapters.tokens import decoder_start, prompt_length
from headwise.models.adapters.writing import GREEDY, encoded, generated, longest_output
from headwise.models.copies import private_copy
from headwise.models.following.findings import Findings, findings_of
from headwise.models.heads import structure_of, unwrapped
from headwise.models.names import Head
from headwise.models.structure import Site, Structure
from headwise.models.tasks import task_of
from headwise.running.inputs import FIRST_ARGUMENT, LABELS, by_position, main_input, real_positions

DECODER_INPUTS = frozenset({"decoder_input_ids", "decoder_inputs_embeds"})

_WRITTEN_TOKENS = 32
_SPOKEN_TOKENS = 256  # as in transformers' pipeline


@contextmanager
def measuring() -> Iterator[None]:
    """No autograd in this thread, though it can be switched on again, which inference mode would not allow."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Runner:
    """Runs a private copy of a model, in eval mode and frozen. Hooks go on that copy, and need no undoing.

    A `served` copy keeps the fast paths of `accelerate`, int8 among them, for as long as nothing hooks it.
    """

    def __init__(self, model: nn.Module, *, needs_heads: bool = True, served: bool = False) -> None:
        self.served = served
        self.model: Any = private_copy(unwrapped(model), fast_paths=served)  # with whatever attributes its library adds
        every = self.structure.sites if needs_heads else ()
        self.sites = [site for site in every if site.heads]
        self.task = task_of(self.model)
        self.config = getattr(self.model, "config", None)
        self.is_transformers = hasattr(self.config, "model_type")
        self.has_decoder = self.is_transformers and getattr(self.config, "is_encoder_decoder", False)
        self.writes = self.has_decoder and self.task in ("seq2seq", "speech-seq2seq")
        self.gives_text = self.writes or self.task == "ctc"
        findings = findings_of(self.model) or Findings()
        self.vocabulary, self._takes_targets = findings.vocabulary, findings.takes_targets
        self.predicts_next = self.vocabulary is not None and self.vocabulary.predicts_next
        self.is_language_model = self.writes or self.predicts_next or self.task in ("causal-lm", "masked-lm")
        self.is_decoder = self.task == "causal-lm" or all(site.causal for site in every)  # whatever its task head
        self.batch_first = all(getattr(site.module, "batch_first", True) for site in every[:1])
        self.batch_first = self.batch_first if self.vocabulary is None else self.vocabulary.batch_first
        self.prompt_length = prompt_length(self.model)
        # Offloaded weights are on the meta device, and their hooks fetch the inputs from any real one.
        weights = list(self.model.parameters())
        self.device = next((weight.device for weight in weights if not weight.is_meta), torch.device("cpu"))
        inner: Any = getattr(self.model, "get_base_model", lambda: self.model)()  # inside a PEFT wrapper
        self._parameters = inspect.signature(inner.forward).parameters
        if self.has_decoder and getattr(self.config, "decoder_start_token_id", None) is None:
            inner.config.decoder_start_token_id = decoder_start(self.model)  # where its forward looks for it

    @cached_property
    def structure(self) -> Structure:
        return structure_of(self.model)

    def sites_of(self, heads: Collection[Head]) -> list[Site]:
        return [site for site in self.sites if not set(heads).isdisjoint(site.heads)]

    def prepare(self, batch: Batch) -> Batch:
        """Ready to run. A decoder that has nothing to read gets the model's own greedy output."""
        batch = self.placed(batch)
        if FIRST_ARGUMENT in batch and hasattr(network_of(self.model), "main_input_name"):
            raise TypeError(
                f"a batch for {type(self.model).__name__} must be its keyword arguments, as a tokenizer gives with "
                "return_tensors='pt', and not a tensor or a pair"
            )
        if self.is_transformers and isinstance(ids := batch.get("input_ids"), Tensor) and ids.ndim < 2:
            raise ValueError(
                f"input_ids must be [examples, tokens], got shape {tuple(ids.shape)}: batch the examples, as a "
                "DataLoader does"
            )
        if self.writes and not {"labels", *DECODER_INPUTS} & batch.keys():
            rows = self.written(batch, _WRITTEN_TOKENS)
            made = self.placed(padded({"input_ids": row[1:], "labels": row[1:]} for row in rows))
            batch |= {"labels": made["labels"], "decoder_attention_mask": made["attention_mask"]}
        return batch

    def placed(self, batch: Batch) -> Batch:
        """The batch on the model's device; and for transformers, in its dtype and without the arguments of None."""
        batch = {name: _usable(value, self.device) for name, value in batch.items()}
        if not self.is_transformers:
            return batch
        batch = {name: value for name, value in batch.items() if value is not None}
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        for name, value in tensors.items():
            if value.is_floating_point() and name not in LABELS:
                batch[name] = value.to(getattr(self.model, "dtype", value.dtype))
        mask = tensors.get("attention_mask")
        reads_end = is_pipeline(self.model) and "logits_to_keep" in batch  # a reranker that scores its last position
        if (reads_end or (self.prompt_length and self.is_decoder)) and mask is not None and mask.ndim == 2:
            # PEFT drops position ids, so padding must not come between its prompt and the text.
            order = (mask == 0).argsort(dim=1, stable=True, descending=reads_end)
            rows = torch.arange(len(mask), device=mask.device)[:, None]
            batch |= {name: batch[name][rows, order] for name in tensors if batch[name].shape[:2] == mask.shape}
        return batch

    def of_text(self, batch: Batch) -> Batch:
        """Outside transformers, the ids are the one argument that a text model can be expected to take."""
        return batch if hasattr(network_of(self.model), "main_input_name") else by_position(batch["input_ids"])

    def run(self, batch: Batch, *, with_labels: bool = False) -> Any:
        """The model's output for a prepared batch."""
        return self.bound(self.model, batch, with_labels=with_labels)()

    def bound(self, model: nn.Module, batch: Batch, *, with_labels: bool = False) -> partial[Any]:
        """The call that `run` makes, for this model or one like it.

        A transformers model needs labels only for its own loss, so it gets them only `with_labels`. Another module gets
        those that it names, or `with_labels` any that it can take.
        """
        batch = {name: value for name, value in batch.items() if name != SOURCES}
        if FIRST_ARGUMENT in batch:
            batch = with_targets(batch) if self._takes_targets else batch
            return partial(model, *(value for name, value in batch.items() if name.isdigit()))
        unwanted = set(LABELS) if self.is_transformers and not with_labels else set(LABELS) - self._parameters.keys()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        if with_labels and takes_any and not self.is_transformers:
            unwanted = set()
        inputs = {name: value for name, value in batch.items() if name not in unwanted}
        if is_pipeline(model):
            return partial(run_pipeline, model, **inputs)
        return partial(model, **(self._implied(batch) | inputs | self._settings() if self.is_transformers else inputs))

    def written(self, batch: Batch, most: int, **settings: Any) -> list[list[int]]:
        """What an encoder-decoder writes for each example, from its start token to its end. By default, greedily."""
        settings = settings or {**GREEDY, "min_length": 0}
        if (first := batch.get(SOURCES, [Source()])[0].first_token) is not None:
            settings["forced_bos_token_id"] = first
        inputs = {name: value for name, value in batch.items() if name != SOURCES}
        inputs |= encoded(self.model, inputs)
        longest = longest_output(self.model, most + 1 + self.prompt_length) - self.prompt_length
        found = generated(self.model, inputs, **settings, max_length=longest, max_new_tokens=None)
        ends = self.model.generation_config.eos_token_id
        ended = torch.isin(found[:, 1:], torch.tensor([] if ends is None else ends, device=found.device))
        lengths = 1 + (ended.cumsum(1) <= ended.long()).sum(1).clamp(max=most)
        return [row[:length] for row, length in zip(found.tolist(), lengths.tolist(), strict=True)]

    def served_text(self, batch: Batch) -> list[list[int]]:
        """As `written`, but whole and under the model's own settings, less any sampling.

        A damaged model may never stop, so a text is cut at a length that depends on its own source alone.
        """
        mosts = [_SPOKEN_TOKENS] * len(main_input(batch))
        if (ids := batch.get("input_ids")) is not None:
            mosts = (2 * batch.get("attention_mask", torch.ones_like(ids)).sum(1) + _WRITTEN_TOKENS).tolist()
        rows = self.written(batch, max(mosts), do_sample=False, num_return_sequences=1)
        return [row[: most + 1] for row, most in zip(rows, mosts, strict=True)]

    def real_tokens(self, batch: Batch, shape: tuple[int, ...]) -> Tensor | None:
        """Booleans of this shape, [B, T], that are False on padding; or None if the batch does not say."""
        if (found := real_positions(batch, shape)) is not None or not self.prompt_length:
            return found
        found = real_positions(batch, (shape[0], shape[1] - self.prompt_length))
        return None if found is None else nn.functional.pad(found, (self.prompt_length, 0), value=True)

    def _settings(self) -> Batch:
        # A tuple would not say what its parts are.
        settings = {} if getattr(self.config, "return_dict", True) else {"return_dict": True}
        return settings | ({"use_cache": False} if "use_cache" in self._parameters else {})

    def _implied(self, batch: Batch) -> Batch:
        """The arguments that follow from the others."""
        if self.writes and "labels" in batch and not DECODER_INPUTS & batch.keys():
            shifted = nn.functional.pad(batch["labels"][:, :-1].clamp(min=0), (1, 0), value=decoder_start(self.model))
            shift = getattr(self.model, "prepare_decoder_input_ids_from_labels", lambda _: shifted)
            return {"decoder_input_ids": shift(batch["labels"])}
        mask, tokens = batch.get("attention_mask"), batch.get("input_ids", batch.get("inputs_embeds"))
        if not self.is_decoder or "position_ids" not in self._parameters or mask is None or tokens is None:
            return {}
        if mask.ndim != 2 or not (mask.long().diff() > 0).any():  # no token follows padding
            return {}
        return {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]}  # as `generate` does


def with_targets(batch: Batch) -> Batch:
    """The ids again as a second argument. They only make a loss, which is not read."""
    return batch | {"1": batch[FIRST_ARGUMENT].contiguous()}


def _usable(value: object, device: torch.device) -> object:
    """Autograd refuses tensors that were made in inference mode, and a mask may hold some, so those are copied."""
    if isinstance(value, Tensor):
        return value.to(device, copy=value.is_inference())
    return copy.deepcopy(value) if isinstance(value, Mask) else value
