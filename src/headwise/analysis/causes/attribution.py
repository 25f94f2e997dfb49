"""Direct logit attribution: what each head writes to the residual stream, as the unembedding reads it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from headwise.analysis.causes.positions import chosen_places, real_queries
from headwise.analysis.causes.trace import one_batch
from headwise.data.batching import Batch
from headwise.models.adapters.transformers import models_in
from headwise.models.edits import Edit
from headwise.models.following.findings import findings_of
from headwise.models.following.follow import noted
from headwise.models.gates import intercept
from headwise.models.made_up import main_output
from headwise.models.names import Head
from headwise.models.structure import Norm, Site, Stack
from headwise.running.following import followed
from headwise.running.inputs import AnyBatch
from headwise.running.runner import Runner, measuring

Ids = int | Sequence[int] | Tensor

_POST_NORM = "normalises the residual stream after each sublayer, so no head writes straight to the logits"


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
    prepared = one_batch(runner, batch)
    if models_in(runner.model):
        reading = _Reading(runner, prepared, position)
    else:
        reading = _FollowedReading(Runner(noted(runner.model, followed(runner.model, prepared)[0])), prepared, position)
    logits = reading.logits
    signs = torch.zeros_like(logits)
    for sign, ids, name in ((1, tokens, "tokens"), (-1, against, "against")):
        if ids is not None or name == "tokens":
            signs += sign * nn.functional.one_hot(_checked_ids(ids, name, logits), logits.shape[1])
    direction = reading.before_norm(reading.norm, reading.after_norm(signs))

    heads: dict[Head, float] = {}
    for site in reading.sites:
        written = direction if site.output_scale is None else direction * site.output_scale.to(direction)
        written = reading.before_norm(site.norm_output, written)
        outputs = reading.outputs[site]
        parts = _before_linear(site.output.module, written, outputs.flatten(1)).view(outputs.shape) * outputs.cpu()
        heads |= zip(site.heads, parts.sum(-1).mean(0).tolist(), strict=True)
    total = float((signs * logits).sum(1).mean())
    if not torch.tensor([total, *heads.values()]).isfinite().all():
        raise ValueError("the logits are not finite: look for NaN in the batch, and try float32")
    return Attribution(heads, total - sum(heads.values()), total)


class _Reading:
    """One pass, and the row of each sample that went into and came out of the modules on the direct path."""

    logits: Tensor  # [B, V]

    def __init__(self, runner: Runner, batch: Batch, position: Ids) -> None:
        self.runner, self.batch, self.position = runner, batch, position
        self.rows: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.outputs: dict[Site, Tensor] = {}
        stacks = self.stacks()
        self.norm, self.stack = stacks[-1].last_norm, stacks[-1].sites[0].stack
        self.sites = [site for stack in stacks for site in stack.sites if site.heads]

        def keep_outputs(site: Site, outputs: Tensor) -> None:
            row = self.row_of(outputs)
            self.outputs[site] = self.outputs[site] + row if site in self.outputs else row  # a layer may run again
            if site.norm_output is not None and self.outputs[site] is not row:
                raise self.refusal("runs a layer twice, and normalises its output anew each time")

        def keep(norm: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> None:
            self.rows[norm] = self.row_of(args[0], norm), self.row_of(result, norm)

        with Edit() as edit:
            for site in self.sites:
                intercept(edit, site, partial(keep_outputs, site))
            for norm in filter(None, (self.norm, *(site.norm_output for site in self.sites))):
                edit.after(norm.module, keep)
            self.run(edit)

    def stacks(self) -> Sequence[Stack]:
        """Those whose heads write to the logits."""
        stack = self.runner.structure.stacks[-1]
        if not self.runner.is_language_model or self.runner.structure.unembedding is None:
            raise self.refusal("is not a language model")
        if not all(block.described for block in stack.blocks):
            raise self.refusal("is of a family whose norms headwise does not know")
        if stack.last_norm is None or any(group.norm_after for block in stack.blocks for group in block.sublayers):
            raise self.refusal(_POST_NORM)
        return [stack]

    def run(self, edit: Edit) -> None:
        def keep(module: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> None:
            self.rows[module] = args[0][:, 0], result[:, 0].clone()

        edit.before(self.unembedding, lambda _, args: (self.row_of(args[0])[:, None],))  # no other logits are made
        edit.after(self.unembedding, keep)
        self.logits = self.runner.run(self.batch).logits[:, 0].cpu().double()

    @property
    def unembedding(self) -> nn.Module:
        assert self.runner.structure.unembedding is not None
        return self.runner.structure.unembedding.module

    def after_norm(self, signs: Tensor) -> Tensor:
        """The direction in the last norm's output that becomes this one in the logits."""
        assert self.norm is not None
        like = self.rows[self.unembedding][0]
        normed, read, raw = (
            each.cpu().double() for each in (self.rows[self.norm.module][1], *self.rows[self.unembedding])
        )
        fits = normed.shape == read.shape
        factor = float((normed * read).sum() / normed.square().sum()) if fits else 1.0  # as in T5
        if not fits or (read - factor * normed).norm() > 0.02 * read.norm():
            raise self.refusal("has layers of its own between the residual stream and the logits")
        # A model may scale or cap its logits. Like the norm's scale, the factor that this came to is held fixed.
        return factor * _before_linear(self.unembedding, signs * (self.logits / raw).where(raw != 0, 1), like)

    def row_of(self, values: Tensor, module: nn.Module | None = None) -> Tensor:
        """`module` is what read or gave them, unless they are heads' outputs."""
        real = real_queries(self.runner, self.batch, self.stack, values.shape[:2])
        wanted = torch.as_tensor(self.position)
        if wanted.dtype == torch.bool or wanted.ndim > 1:
            raise ValueError(f"position must be a number, or one for each sample; got {self.position!r:.60}")
        return values[chosen_places(wanted.reshape(-1, 1), real).to(values.device)]

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"cannot split the logits of {type(self.runner.model).__name__}, which {reason}: use trace_heads for its "
            "heads' effects"
        )

    def before_norm(self, norm: Norm | None, direction: Tensor) -> Tensor:
        """The direction in a norm's input that becomes this one in its output, at the scale that the pass gave it."""
        if norm is None:
            return direction
        x = self.rows[norm.module][0].cpu().double()
        direction = direction if norm.weight is None else direction * norm.weight.cpu().double()
        if norm.centred:
            x, direction = x - x.mean(-1, keepdim=True), direction - direction.mean(-1, keepdim=True)
        return direction / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()


class _FollowedReading(_Reading):
    """Of a module of the user's own, which has been followed. Its output layer need not be a module that it calls."""

    def stacks(self) -> Sequence[Stack]:
        structure = self.runner.structure
        if stacks := [stack for stack in structure.stacks if stack.output_layer is not None]:
            return stacks
        if any(site.norm_after for site in structure.sites):
            raise self.refusal(_POST_NORM)
        raise self.refusal(
            "does not give, for each token, one projection of a sum of its layers' outputs, with at most one norm's "
            "module in between"
        )

    def run(self, edit: Edit) -> None:
        logits = main_output(self.runner.run(self.batch))
        assert logits is not None
        self.logits = self.row_of(logits, self.runner.model).cpu().double()

    def after_norm(self, signs: Tensor) -> Tensor:
        layer = self.stacks()[-1].output_layer
        assert layer is not None
        tokens = signs.any(0).nonzero()[:, 0]
        return layer.scale * signs[:, tokens] @ layer.linear.weight[tokens].cpu().double()

    def row_of(self, values: Tensor, module: nn.Module | None = None) -> Tensor:
        findings, model = findings_of(self.runner.model), self.runner.model
        assert findings is not None
        if module is not None and values.ndim != 3:
            raise self.refusal("does not keep its tokens as [batch, length, width] or [length, batch, width]")
        is_swapped = any(model.get_submodule(path) is module for path in findings.time_first)
        return super().row_of(values.transpose(0, 1) if is_swapped else values)


def _before_linear(module: nn.Module, direction: Tensor, x: Tensor) -> Tensor:
    """`direction` @ weight, found by autograd because the weight may be offloaded or have an adapter."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        result = module.forward(x)
        return torch.autograd.grad(result, x, direction.to(result))[0].cpu().double()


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
