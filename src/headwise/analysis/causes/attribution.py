"""Direct logit attribution: what each head writes to the residual stream, as the unembedding reads it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headwise.analysis.causes.positions import chosen_places, real_queries
from headwise.analysis.causes.trace import one_batch
from headwise.data.batching import Batch
from headwise.models.edits import Edit
from headwise.models.gates import intercept
from headwise.models.names import Head
from headwise.models.structure import Norm, Site
from headwise.running.inputs import AnyBatch
from headwise.running.runner import Runner, measuring

Ids = int | Sequence[int] | Tensor


class Attribution(NamedTuple):
    """Means over the batch, in logits. The heads and the rest add up to the total."""

    heads: dict[Head, float]
    rest: float  # the embeddings, feed-forward sublayers and biases
    total: float


@measuring()
def attribute_logits(
    model: nn.Module, batch: AnyBatch, tokens: Ids, *, against: Ids | None = None, position: Ids = -1
) -> Attribution:
    """Split the logit of `tokens`, less that of `against`, into what each head writes directly to the residual stream.

    The final norm's scale is held fixed. `tokens`, `against` and `position` are each one number, or one for each
    sample. Positions count a sample's real tokens, so -1 is its last. The model must be a pre-norm language model; of
    an encoder-decoder, the decoder's and the cross-attention heads are given.
    """
    runner = Runner(model)
    reading = _Reading(runner, one_batch(runner, batch), position)
    logits, raw = reading.logits, reading.rows[reading.unembedding][1]
    signs = torch.zeros_like(logits)
    for sign, ids, name in ((1, tokens, "tokens"), (-1, against, "against")):
        if ids is not None or name == "tokens":
            signs += sign * nn.functional.one_hot(_checked_ids(ids, name, logits), logits.shape[1])
    # A model may scale or cap its logits. Like the norm's scale, the factor that this came to is held fixed.
    direction = reading.before_linear(reading.unembedding, signs * (logits / raw).where(raw != 0, 1))
    direction = reading.before_norm(reading.norm, direction * reading.factor)

    heads: dict[Head, float] = {}
    for site in reading.sites:
        written = direction if site.output_scale is None else direction * site.output_scale.to(direction)
        written = written if site.norm_output is None else reading.before_norm(site.norm_output, written)
        outputs = reading.outputs[site]
        parts = reading.before_linear(site.output.module, written, outputs.flatten(1)).view_as(outputs) * outputs
        heads |= zip(site.heads, parts.sum(-1).mean(0).tolist(), strict=True)
    total = float((signs * logits).sum(1).mean())
    if not torch.tensor([total, *heads.values()]).isfinite().all():
        raise ValueError("the logits are not finite: look for NaN in the batch, and try float32")
    return Attribution(heads, total - sum(heads.values()), total)


class _Reading:
    """One pass, and the row of each sample that went into and came out of the modules on the direct path."""

    def __init__(self, runner: Runner, batch: Batch, position: Ids) -> None:
        self.name = type(runner.model).__name__
        structure = runner.structure
        stack = structure.stacks[-1]
        groups = [group for block in stack.blocks for group in block.sublayers]
        if not runner.is_language_model or structure.unembedding is None:
            raise self.refusal("is not a language model")
        if not all(block.described for block in stack.blocks):
            raise self.refusal("is of a family whose norms headwise does not know")
        if stack.last_norm is None or any(group.norm_after for group in groups):
            raise self.refusal(
                "normalises the residual stream after each sublayer, so no head writes straight to the logits"
            )
        self.norm, self.unembedding = stack.last_norm, structure.unembedding.module
        self.sites = [group for group in groups if isinstance(group, Site) and group.heads]
        self.rows: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.outputs: dict[Site, Tensor] = {}

        def row_of(values: Tensor) -> Tensor:
            real = real_queries(runner, batch, groups[0].stack, values.shape[:2])
            wanted = torch.as_tensor(position)
            if wanted.dtype == torch.bool or wanted.ndim > 1:
                raise ValueError(f"position must be a number, or one for each sample; got {position!r:.60}")
            return values[chosen_places(wanted.reshape(-1, 1), real).to(values.device)]

        def keep_outputs(site: Site, outputs: Tensor) -> None:
            self.outputs[site] = row_of(outputs)

        def keep(module: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> None:
            narrowed = module is self.unembedding
            self.rows[module] = (args[0][:, 0], result[:, 0].clone()) if narrowed else (row_of(args[0]), row_of(result))

        with Edit() as edit:
            for site in self.sites:
                intercept(edit, site, partial(keep_outputs, site))
            for norm in filter(None, (self.norm, *(site.norm_output for site in self.sites))):
                edit.after(norm.module, keep)
            edit.before(self.unembedding, lambda _, args: (row_of(args[0])[:, None],))  # no other logits are made
            edit.after(self.unembedding, keep)
            self.logits = runner.run(batch).logits[:, 0].cpu().double()
        raw = self.rows[self.unembedding][1].cpu().double()
        self.rows[self.unembedding] = self.rows[self.unembedding][0], raw

        normed, read = self.rows[self.norm.module][1].cpu().double(), self.rows[self.unembedding][0].cpu().double()
        fits = normed.shape == read.shape
        self.factor = float((normed * read).sum() / normed.square().sum()) if fits else 1.0  # as in T5
        if not fits or (read - self.factor * normed).norm() > 0.02 * read.norm():
            raise self.refusal("has layers of its own between the residual stream and the logits")
        self.outputs = {site: outputs.cpu().double() for site, outputs in self.outputs.items()}

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"cannot split the logits of {self.name}, which {reason}: use trace_heads for its heads' effects"
        )

    def before_linear(self, module: nn.Module, direction: Tensor, x: Tensor | None = None) -> Tensor:
        """`direction` @ weight, found by autograd because the weight may be offloaded or have an adapter."""
        like = self.rows[self.unembedding][0]
        with torch.enable_grad():
            x = (like if x is None else x.to(like)).detach().requires_grad_()
            result = module.forward(x)
            return torch.autograd.grad(result, x, direction.to(result))[0].cpu().double()

    def before_norm(self, norm: Norm, direction: Tensor) -> Tensor:
        """The direction in a norm's input that becomes this one in its output, at the scale that the pass gave it."""
        x = self.rows[norm.module][0].cpu().double()
        direction = direction if norm.weight is None else direction * norm.weight.cpu().double()
        if norm.centred:
            x, direction = x - x.mean(-1, keepdim=True), direction - direction.mean(-1, keepdim=True)
        return direction / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()


def _checked_ids(given: object, name: str, logits: Tensor) -> Tensor:
    samples, vocabulary = logits.shape
    try:
        ids = torch.as_tensor(given, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be token ids, as the tokenizer's `encode` gives; got {given!r:.60}") from None
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must be token ids, which are whole numbers; got {ids.dtype}")
    if ids.shape not in ((), (1,), (samples,), (samples, 1)):
        raise ValueError(f"{name} must be one token id, or [{samples}] for one a sample; got shape {list(ids.shape)}")
    if len(wrong := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(f"{name} must be ids from 0 to {vocabulary - 1}; got {int(wrong[0])}")
    return ids.flatten().long().expand(samples)
