"""One call from a model, or from its weights, to a picture of every head."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from headwise.analysis.roles.result import Roles
from headwise.models.names import Head, Heads, is_vision_stack, stack_kind
from headwise.support.extras import is_mlx_module
from headwise.support.files import PathLike, atomic_file
from headwise.viewer.arrays import Array, guessed_axes, split_heads
from headwise.viewer.axes import Query, Sequences, read_images, read_tokens, sequences_of
from headwise.viewer.figures import draw_figure
from headwise.viewer.page import render_frame, render_page
from headwise.viewer.paper import FIGURE_SUFFIXES, check_figure_name, save_figure
from headwise.viewer.patterns import read_roles
from headwise.viewer.scene import Map, Scene, build_samples, layer_means, removed_among, shown_heads
from headwise.viewer.scores import read_scores

Tokens = Sequence[str] | Sequence[Sequence[str]] | Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image
    from torch import nn
    from transformers import PreTrainedTokenizerBase as Tokenizer

    from headwise.data.batches import Processor


class View:
    """What `view` returns. As the last value of a notebook cell, it shows itself."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self.notes = scene.notes

    @cached_property
    def html(self) -> str:
        """The whole page. It needs no other file, and makes no request."""
        return render_page(self._scene)

    def figure(
        self, heads: Heads | None = None, *, sample: int = 0, query: Query = 0, mean: bool = False, sort: bool = False
    ) -> "Figure":
        """A Matplotlib figure of some or all of the heads. Up to six are drawn large, with their tokens.

        `query` is the position, or the (row, column) of the patch, that an image is seen from. `mean` draws each
        layer's mean over those heads, and `sort` puts the highest score first.
        """
        heads = list(heads) if isinstance(heads, Iterator) else heads
        scene, maps = self._scene, self._maps(heads, sample)
        if sort and (scene.scores is None or mean):
            raise ValueError("sort orders heads by their scores: give view scores=, and leave out mean")
        removed = [] if mean or sort else removed_among([each.head for each in scene.samples[0]], scene.removed, heads)
        if mean:
            maps = layer_means(maps)
        if sort:
            maps.sort(key=lambda shown: math.inf if (score := scene.score_of(shown)) is None else -score)
        return draw_figure(scene, maps, removed, query, is_ranked=sort, is_whole=heads is None)

    def weights(self, heads: Heads, *, sample: int = 0, query: Query | None = None) -> np.ndarray:
        """A head's weights as shown, [Q, K], without padding; or the mean of several, such as "5.*".

        With `query`, a position or the (row, column) of a patch, it is that query's weights alone, [K].
        """
        maps = self._maps(heads, sample)
        if len({(shown.queries, shown.keys) for shown in maps}) > 1:
            raise ValueError("these heads look at different sequences, and so have no mean: choose those of one stack")
        weights = np.mean([shown.weights() for shown in maps], axis=0)
        return weights if query is None else weights[maps[0].queries.position(query)]

    def _maps(self, heads: Heads | None, sample: int) -> list[Map]:
        samples = self._scene.samples
        if not -len(samples) <= sample < len(samples):
            raise ValueError(f"there is no sample {sample}: this view has {len(samples)}, counted from 0")
        maps = {shown.head: shown for shown in samples[sample]}
        return [maps[head] for head in shown_heads(list(maps), heads)]

    def save(self, path: PathLike) -> Path:
        """Write the page to an .html file, or the first sample's figure to a .png, .svg or .pdf one."""
        if is_figure(path):
            save_figure(self.figure(), path)
        else:
            with atomic_file(path) as draft:
                draft.write_text(self.html, encoding="utf-8")
        return Path(path).expanduser()

    def _repr_html_(self) -> str:
        return render_frame(self.html)

    def __repr__(self) -> str:
        return f'<View of {len(self._scene.samples[0])} heads: .save("page.html") writes it>'


def is_figure(path: PathLike) -> bool:
    """Whether `path` names a figure and not a page. Raises if it can be neither."""
    suffix = Path(path).suffix.lower()
    if suffix in FIGURE_SUFFIXES:
        check_figure_name(path)
    elif suffix not in (".html", ".htm"):
        raise ValueError(f"cannot tell the format from {Path(path).name!r}: end it in .html, .png, .svg or .pdf")
    return suffix in FIGURE_SUFFIXES


def view(
    source: "nn.Module | PathLike | Array | Sequence[object] | Mapping[Any, Any]",
    inputs: object = None,
    *,
    tokenizer: "Processor | None" = None,
    pair: str | list[str] | None = None,
    target: str | list[str] | None = None,
    max_length: int | None = None,
    tokens: Tokens | None = None,
    query_tokens: Tokens | None = None,
    image: "Image | Array | Sequence[Image | Array] | None" = None,
    heads: Heads | None = None,
    roles: bool | Roles | None = True,
    title: str | None = None,
    scores: Mapping[Any, float] | None = None,
    score_label: str = "score",
) -> View:
    """A page that shows every head: `view(model, text)`, or `view(weights, tokens)`.

    Args:
        source: a model, or its hub name or folder. Or weights: the maps of `record`, a transformers output or its
            `attentions`, or a NumPy, torch or MLX array [K], [Q, K], [H, Q, K], [L, H, Q, K] or [L, B, H, Q, K].
            Four axes are [B, H, Q, K] where `inputs`, `tokens` or `image` has an entry for each sample, and for a torch
            or MLX array with none of those. Differences of weights get a signed scale.
        inputs: for a model: a text, a PIL image, the path of an image or a sound, a list of any of those, a dict of
            keyword arguments, a tensor or a tuple of arguments. For weights: the tokens, or the tokenizer's output,
            whose padding is then left out.
        tokenizer: a tokenizer or a processor. The default is the one saved with a pretrained model.
        pair: the second sentence of each text.
        target: the text that a decoder reads. The default is what the model writes.
        max_length: truncate texts to this many tokens. They are always truncated to the model's limit.
        tokens: a name for each position, or one such list a sample.
        query_tokens: the decoder's tokens; or the queries', where they are not the keys.
        image: the picture whose patches the keys are.
        heads: names such as "5.3" or "5.*". The default is all.
        roles: True runs `find_roles` on a text model. False labels heads from these maps alone, as is done for
            weights. Or give a result of `find_roles`.
        title: the page's heading. The default is the model's name.
        scores: a number for each head, as `score_heads` and `trace_heads` give, to colour and sort the grid by.
        score_label: what to call them.
    """
    heads = list(heads) if isinstance(heads, Iterator) else heads
    labelled = {} if roles is None or isinstance(roles, bool) else read_roles(roles)
    if isinstance(source, str | os.PathLike):
        from headwise.checkpoints.loading import load_served

        source = load_served(source, dtype="float32")

    if is_mlx_module(source):
        from headwise.viewer.mlx import run_module

        source, inputs, title = run_module(source, inputs), None, title or type(source).__name__

    maps: Mapping[Head, Array]
    if hasattr(source, "register_forward_hook"):  # a torch module
        from headwise.models.adapters.sentence import network_of
        from headwise.viewer.running import run_model

        maps, keys, queries, vision, found, notes, predictions, removed, whole_cache = run_model(
            cast("nn.Module", source),
            image if inputs is None else inputs,
            tokenizer=tokenizer,
            pair=pair,
            target=target,
            heads=heads,
            max_length=max_length,
            with_roles=roles is True,
        )
        labelled = labelled if found is None else read_roles(found)
        title = title or getattr(network_of(source), "name_or_path", "") or type(source).__name__
        image = None if inputs is None else image
    else:
        if (pair, target, max_length) != (None, None, None):
            raise ValueError("pair, target and max_length go with a model: for weights, give tokens and query_tokens")
        keys, queries, vision, notes, predictions = Sequences(), None, None, [], []
        if isinstance(inputs, Mapping):
            speller = cast("Tokenizer | None", tokenizer)
            keys = sequences_of(inputs, speller)
            queries = sequences_of(inputs, speller, "decoder_") if "decoder_input_ids" in inputs else None
            if "input_ids" in inputs and inputs.get("pixel_values") is not None:
                vision = Sequences(images=read_images(inputs["pixel_values"]))
            elif image is None:
                image = inputs.get("pixel_values")
        elif inputs is not None and tokens is not None:
            raise ValueError("the tokens are given twice: pass query_tokens= for those of the queries")
        elif inputs is not None:
            tokens = cast("Tokens", inputs)
        count = _named(keys, queries, tokens, None, image)[0].samples()
        every, notes = split_heads(source, samples=count), guessed_axes(source, count)
        if any(stack_kind(head.stack) in ("encoder", "cross") for head in every):
            queries = queries or Sequences()
        if len({is_vision_stack(head.stack) for head in every}) > 1:
            vision = vision or Sequences()
        maps = {head: every[head] for head in shown_heads(list(every), heads)}
        removed = removed_among(list(every), getattr(source, "_removed", ()), heads)
        whole_cache = getattr(source, "_whole_cache", [])
    if vision is not None and image is not None:
        vision, image = Sequences(images=read_images(image)), None
    keys, queries = _named(keys, queries, tokens, query_tokens, image)
    samples = build_samples(maps, keys, queries, vision)
    shown_scores = None if scores is None else read_scores(scores, score_label, maps.keys())
    return View(Scene(samples, title or "Attention", labelled, notes, shown_scores, removed, predictions, whole_cache))


def _named(
    keys: Sequences, queries: Sequences | None, tokens: object, query_tokens: object, image: object
) -> tuple[Sequences, Sequences | None]:
    if tokens is not None:
        keys = replace(keys, tokens=read_tokens(tokens), byte_level=None, typed=None)
    if query_tokens is not None:
        queries = replace(
            queries or Sequences(), tokens=read_tokens(query_tokens), byte_level=None, is_decoder_input=False
        )
    if image is not None:
        keys = replace(keys, images=read_images(image))
    return keys, queries
