"""Any model's output as rows of numbers, one for each prediction that it makes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from headwise.data.batching import IGNORED, Batch
from headwise.models.edits import Edit
from headwise.models.gates import intercept
from headwise.models.made_up import main_output
from headwise.running import probes
from headwise.running.inputs import fingerprints, main_input
from headwise.running.runner import Runner

Output = Literal["logits", "values", "mean", "first", "last"]
Kind = Literal["logits", "values", "embedding"]

_IMPOSSIBLE = -1e4  # a logit that softmax takes to 0, and that can still be subtracted


@dataclass(frozen=True)
class Prediction:
    """A classifier gives a row an example, and a language model a row a token. Padding gives none."""

    kind: Kind
    rows: Tensor  # [N, C] in float32 or wider; embeddings have length 1
    real: Tensor  # [B, T] booleans, True N times
    seeds: Tensor  # [B]
    targets: Tensor | None  # [N] labels, which may be IGNORED
    lengths: Tensor | None = None  # [N, 1]: the embeddings' own

    @property
    def labelled(self) -> Tensor:
        """[N] booleans."""
        assert self.targets is not None
        return (self.targets != IGNORED).reshape(len(self.rows), -1).any(1)

    def per_example(self, values: Tensor, counted: Tensor | None = None) -> Tensor:
        """[N] to [B]: the mean over each example's rows, or over those that are `counted`."""
        owners = self.real.nonzero()[:, 0]
        weights = torch.ones_like(values) if counted is None else counted.to(values)
        zeros = values.new_zeros(len(self.real))
        return zeros.index_add(0, owners, values * weights) / zeros.index_add(0, owners, weights).clamp(min=1)

    def divergence(self, original: "Prediction") -> Tensor:
        """[N]: KL divergence for logits, 1 - cosine for embeddings, and half the squared distance for values."""
        if self.kind != "logits":
            return (self.rows - original.rows).square().sum(-1) / 2
        theirs = original.rows.log_softmax(-1)
        return (theirs.exp() * (theirs - self.rows.log_softmax(-1))).sum(-1)

    def label_losses(self) -> Tensor:
        """[N]: cross-entropy, or squared error for values; 0 where there is no label."""
        assert self.targets is not None
        if self.kind == "logits":
            return nn.functional.cross_entropy(self.rows, self.targets, reduction="none")
        counted = self.targets != IGNORED
        return (self.rows - self.targets).where(counted, 0.0).square().sum(-1) / counted.sum(-1).clamp(min=1)

    def probe(self, temperature: float = 1.0) -> Tensor:
        """A random direction v for each row, such that (v . change)^2 / 2 estimates that change's divergence.

        One backward pass along it stands in for one a class. With two classes it is exact.
        """
        owners = self.real.nonzero()[:, 0]
        places = (self.real.cumsum(1) - 1)[self.real]
        starts = probes.window_starts(self.seeds.to(owners.device)[owners], places)
        width = self.rows.shape[1]
        noise = torch.from_numpy(probes.noise_for(width)).to(self.rows).unfold(0, width, 1)[starts]
        if self.kind != "logits":
            return probes.for_values(noise)
        return probes.for_logits(noise, (self.rows.detach() / temperature).softmax(-1))


class Predictor(Runner):
    """A runner that also reads the model's output."""

    def __init__(self, model: nn.Module, output: Output | None = None, *, served: bool = False) -> None:
        if output is not None and output not in get_args(Output):
            raise ValueError(f"output must be one of {', '.join(get_args(Output))}; got {output!r}")
        super().__init__(model, served=served)
        self.output = output
        self._sizes: dict[torch.Size, int] = {}
        if not self.sites and not served:
            raise ValueError(f"{type(self.model).__name__} has no heads left")

    def call(self, batch: Batch, *, with_labels: bool = False) -> tuple[Any, int]:
        """The model's output for a prepared batch, and the number of examples."""
        if self.is_transformers:
            return self.run(batch, with_labels=with_labels), len(main_input(batch))
        if not self.served:
            return self._counted(batch)
        # The hook that counts would take an accelerated model off its fast paths, so it gets a pass of its own.
        if (shape := main_input(batch).shape) not in self._sizes:
            self._sizes[shape] = self._counted(batch)[1] if self.sites else shape[not self.batch_first]
        return self.run(batch), self._sizes[shape]

    def _counted(self, batch: Batch) -> tuple[Any, int]:
        sizes: list[int] = []
        with Edit() as edit:
            intercept(edit, self.sites[0], lambda outputs: sizes.append(len(outputs)))
            result = self.run(batch)
        return result, sizes[0] if sizes else len(main_input(batch))

    def __call__(self, batch: Batch) -> Prediction:
        result, examples = self.call(batch)
        values, output = self._values(result, batch, examples)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if not self.batch_first and values.ndim > 2 and values.shape[1] == examples:
            values = values.transpose(0, 1)
        if examples == 1 and values.shape[:1] != (1,):
            values = values[None]
        if values.shape[:1] != (examples,):
            raise ValueError(f"expected an output for each of {examples} examples, got shape {tuple(values.shape)}")
        values = values.reshape(examples, -1, values.shape[-1] if values.ndim > 1 else 1)
        real = self._real(batch, values)
        kind: Kind = "embedding"
        lengths = None
        if output == "logits" or output == "values":
            kind = output
        else:
            values, real = _pool(values, real, output), real.any(1, keepdim=True)
            values, lengths = nn.functional.normalize(values, dim=-1), values.detach().norm(dim=-1, keepdim=True)[real]
        targets = self._targets(batch, kind, values, real)
        rows = values.flatten(0, 1) if real.all() else values[real]
        seeds = fingerprints(batch, examples, batch_first=self.batch_first)
        return Prediction(kind, rows, real, seeds, None if targets is None else targets[real], lengths)

    def _values(self, result: object, batch: Batch, examples: int) -> tuple[Tensor, Output]:
        """The tensor to read, and how."""
        named = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
        if "start_logits" in named:
            ends = torch.stack([named["start_logits"], named["end_logits"]], 1)
            real = self.real_tokens(batch, named["start_logits"].shape)
            return ends if real is None else ends.masked_fill(~real[:, None], _IMPOSSIBLE), "logits"
        if "logits" in named:
            scored = self.task.endswith("classification") and (
                named["logits"].shape[-1] == 1
                or getattr(self.config, "problem_type", None) in ("regression", "multi_label_classification")
            )
            return self._unprompted(named["logits"], batch), self.output or ("values" if scored else "logits")
        if "sentence_embedding" in named and (self.output is None or "last_hidden_state" not in named):
            return named["sentence_embedding"], "mean"
        if "last_hidden_state" in named:
            states = self._unprompted(named["last_hidden_state"], batch)
            has_class_token = "pixel_values" in batch and math.isqrt(states.shape[1]) ** 2 != states.shape[1]
            return states, self.output or ("first" if has_class_token else "mean")
        if (values := main_output(result)) is None:
            raise TypeError(f"the model must return a float tensor with a row an example, got {type(result).__name__}")
        classes = isinstance(batch.get("labels"), Tensor) and not batch["labels"].is_floating_point()
        axes = values.ndim - (examples > 1 or len(values) == 1)  # of one example's output
        chooses = (
            axes > 0
            and values.shape[-1] > 1
            and (axes == 1 or classes or self.is_language_model or self.vocabulary is not None)
        )
        return values, self.output or ("logits" if chooses else "values")

    def _unprompted(self, values: Tensor, batch: Batch) -> Tensor:
        """A learnt prompt's positions are no part of any example."""
        if not self.prompt_length or self.has_decoder or values.ndim != 3:
            return values
        return values[:, -main_input(batch).shape[1] :]

    def _real(self, batch: Batch, values: Tensor) -> Tensor:
        shape, labels = values.shape[:2], batch.get("labels")
        if labels is not None and (self.task == "masked-lm" or self.writes):
            return labels != IGNORED
        if self.task == "ctc" and "attention_mask" in batch:
            return self.model._get_feature_vector_attention_mask(shape[1], batch["attention_mask"])
        # A source's padding says nothing of a target, even one of the same length.
        of_source = ("attention_mask",) if self.has_decoder else ("src", "memory") if "tgt" in batch else ()
        masks = {name: mask for name, mask in batch.items() if not name.startswith(of_source)}
        real = None if self.task == "question-answering" else self.real_tokens(masks, shape)
        return values.new_ones(shape, dtype=torch.bool) if real is None else real.to(values.device)

    def _targets(self, batch: Batch, kind: Kind, values: Tensor, real: Tensor) -> Tensor | None:
        labels = batch.get("labels")
        if kind == "embedding" or self.task == "ctc":
            return None
        if "start_positions" in batch and "end_positions" in batch:
            labels = torch.stack([batch["start_positions"], batch["end_positions"]], 1)
        if self.task == "causal-lm" or (labels is None and self.writes):
            tokens = batch.get("decoder_input_ids", batch.get("input_ids")) if labels is None else labels
            if tokens is None:
                return None
            labels = nn.functional.pad(tokens.masked_fill(~real, IGNORED)[:, 1:], (0, 1), value=IGNORED)
        if self.predicts_next and kind == "logits":
            return self._next_tokens(batch, real)
        if labels is None:
            return None
        labels = torch.as_tensor(labels, device=values.device)
        if self.prompt_length and self.task == "token-classification":
            labels = labels[:, -real.shape[1] :]  # PEFT's own loss needs some for the prompt
        if not self.batch_first and labels.ndim > 1 and labels.shape[:2] == real.shape[::-1]:
            labels = labels.transpose(0, 1)
        if kind == "values":
            return labels.reshape(values.shape).to(values) if labels.numel() == values.numel() else None
        wrong = labels[(labels != IGNORED) & ((labels < 0) | (labels >= values.shape[-1]))]
        if labels.is_floating_point() or labels.numel() != real.numel() or len(wrong):
            cure = '. For a regression, pass output="values"' if labels.is_floating_point() else ""
            raise ValueError(
                f"labels must be {real.numel()} class ids from 0 to {values.shape[-1] - 1}, one a prediction; got "
                f"{tuple(labels.shape)} {labels.dtype}" + (f" with {wrong[0].item()}" if len(wrong) else "") + cure
            )
        return labels.reshape(real.shape).long()

    def _next_tokens(self, batch: Batch, real: Tensor) -> Tensor:
        """For a language model of the user's own. Its labels may be the next tokens already, or the ids again."""
        assert self.vocabulary is not None
        ids: Tensor = batch[self.vocabulary.entry]
        labels: Tensor = batch.get("labels", ids)
        ids, labels = (ids, labels) if self.batch_first else (ids.T, labels.T)
        is_real = (labels >= 0) & real
        if self.vocabulary.padding is not None:
            is_real &= labels != self.vocabulary.padding
        targets = labels.long().where(is_real, IGNORED)
        if not torch.equal(labels[is_real].long(), ids[is_real].long()):
            return targets
        return nn.functional.pad(targets[:, 1:], (0, 1), value=IGNORED)


def _pool(states: Tensor, real: Tensor, how: Output) -> Tensor:
    counts = real.cumsum(1)
    chosen = real if how == "mean" else real & (counts == (1 if how == "first" else counts[:, -1:]))
    return states.where(chosen[..., None], 0.0).sum(1, keepdim=True) / chosen.sum(1).clamp(min=1)[:, None, None]
