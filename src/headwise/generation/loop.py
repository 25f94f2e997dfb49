"""The token loop of greedy search and sampling, in the place of transformers' `_sample` and with its results."""

import math
from typing import Any

import numpy as np
import torch
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput, streamers

from headwise.generation.passes import Passes, Request
from headwise.generation.sampling import Sampler, tensor_of
from headwise.generation.stopping import Stopper
from headwise.models.stock_code import has_stock_method

_TEXT_STREAMERS = streamers.TextStreamer, streamers.TextIteratorStreamer, streamers.AsyncTextIteratorStreamer


def decode(request: Request) -> Any:
    config, streamer = request.config, request.streamer
    sampler, stopper = Sampler(request.processors, config.do_sample), Stopper(request.criteria)
    may_change = sampler.calls_other_code or stopper.calls_other_code or not _only_shows_text(streamer)
    passes = Passes(request, may_change)
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    shows_scores = sampler.calls_other_code or all_scores is not None or all_logits is not None
    skips_finished = stopper.pads and not (shows_scores or passes.is_cache_shown or request.fused.reads_length)
    longest = request.criteria.max_length or math.inf

    ids = request.prompt.numpy()
    rows = unfinished = list(range(len(ids)))  # those that are computed, and those that go on
    logits = passes.prefill()
    try:
        while True:
            if shows_scores:  # so that whoever keeps them does not keep a whole draft's
                logits = logits.copy()
            scores = sampler.process(ids, logits, rows, is_private=all_logits is None)
            if all_scores is not None:
                all_scores += (tensor_of(scores),)
            if all_logits is not None:
                all_logits += (torch.from_numpy(logits),)
            chosen = sampler.choose(scores, rows, logits.shape)
            if stopper.pads and len(unfinished) < len(ids):
                padded = np.full(len(ids), int(config._pad_token_tensor))
                padded[unfinished] = chosen if skips_finished else np.take(chosen, unfinished)
                chosen = padded.tolist()
            tokens = np.array(chosen, np.int64)
            ids = np.concatenate([ids, tokens[:, None]], 1)
            unfinished = stopper.unfinished(ids, all_scores, unfinished)
            if streamer is not None:
                streamer.put(torch.from_numpy(tokens))
            if not unfinished:
                break
            rows = unfinished if skips_finished else rows
            logits = passes.after(ids, rows, room=longest - ids.shape[1] - 1)
    finally:
        passes.drop_draft()
    if streamer is not None:
        streamer.end()
    sequences: Any = torch.from_numpy(ids).clone()
    if not config.return_dict_in_generate:
        return sequences
    kind = GenerateEncoderDecoderOutput if request.model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return kind(sequences=sequences, scores=all_scores, logits=all_logits, cache=passes.cache)


def _only_shows_text(streamer: object) -> bool:
    """So the model need not be checked again after each token of a draft."""
    if type(streamer) not in _TEXT_STREAMERS:
        return streamer is None
    return all(
        name not in vars(streamer) and has_stock_method(type(streamer), name) for name in ("put", "on_finalized_text")
    )
