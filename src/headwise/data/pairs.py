"""Pairs of texts for search and similarity: an embedder reads the two apart, and a reranker together."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from headwise.data.batches import Batcher, Batches
from headwise.data.batching import Source
from headwise.data.columns import simplify
from headwise.data.examples import Example, Examples, joined, spread
from headwise.data.labels import score_of

_QUERIES = {"query", "question", "anchor"}
_EQUALS = {"sentence1", "premise", "question1", "text1", "texta", "sentencea", "1string"}
_CANDIDATES = 5  # for each query, where the file gives only its right passage


def embedder_batches(examples: Examples, batcher: Batcher, limit: int) -> Batches:
    """Queries and their passages, each once; or else the two halves of each pair."""
    chosen = list(spread(examples, len(examples), limit))
    scores = scores_of(examples, chosen)
    name = simplify(examples.columns.text)
    if name in _EQUALS or (scores and not (name in _QUERIES and set(scores) <= {0, 1})):
        for group, example in enumerate(chosen):
            source = Source(group, "half", score=scores[group] if scores else None)
            batcher.add(example.text, source=source)
            batcher.add(str(example.pair), source=source)
        return batcher.finish(examples.notes(limit, with_gold=bool(scores)))
    groups = {passage: group for group, passage in enumerate(dict.fromkeys(str(example.pair) for example in chosen))}
    relevant = defaultdict(list)
    for place, example in enumerate(chosen):
        if not scores or scores[place]:
            relevant[example.text].append(groups[str(example.pair)])
    for passage, group in groups.items():
        batcher.add(passage, source=Source(group, "passage"))
    for query, found in relevant.items():
        batcher.add(query, source=Source(found[0], "query", tuple(dict.fromkeys(found))))
    apart = f"{len(relevant):,} queries and {len(groups):,} passages are embedded apart"
    return batcher.finish([*examples.notes(limit, with_gold=bool(scores)), apart])


def scorer_batches(examples: Examples, batcher: Batcher, limit: int) -> Batches:
    """For a model with one output. `limit` counts its rows, of which a query with candidates has several."""
    chosen = list(spread(examples, len(examples), limit))
    scores = scores_of(examples, chosen)
    has_queries = examples.columns.pair is not None and simplify(examples.columns.text) in _QUERIES
    notes = examples.notes(limit, with_gold=bool(scores))
    rows: Sequence[tuple[Example, Source]] = []
    if has_queries and scores and set(scores) <= {0, 1}:
        rows = list(_listed_candidates(examples, limit))
    elif has_queries and not scores and len({example.pair for example in chosen}) > 1:
        rows = list(_found_candidates(chosen, limit))
        queries = len({source.group for _, source in rows})
        notes.append(f"{queries:,} queries each rank their own passage among others that share the most words with it")
    rows = rows or [(example, Source(score=scores[place] if scores else None)) for place, example in enumerate(chosen)]
    for example, source in rows:
        batcher.add_row(batcher.encode_example(example), source)
    return batcher.finish(notes)


def scores_of(examples: Examples, chosen: Sequence[Example]) -> list[float]:
    """Each example's score. Empty if the labels are not numbers, or are answers or classes of entailment."""
    is_score = "answer" not in simplify(examples.gold_column) and simplify(examples.columns.text) != "premise"
    scores = [score_of(example.gold) for example in chosen] if is_score else []
    found = [score for score in scores if score is not None]
    if 2 * len(found) <= len(scores) or set(found) == {-1}:
        return []
    if len(found) < len(scores):
        example = chosen[scores.index(None)]
        raise examples.mistake(example.line, "this row has no number for its score: give it one, or pass --label none")
    return found


def _listed_candidates(examples: Examples, limit: int) -> Iterator[tuple[Example, Source]]:
    """Whole queries, each with the candidates that the file gives it. It needs both right and wrong ones."""
    seen = defaultdict(set)
    for example in examples:
        seen[hash(example.text)].add(bool(score_of(example.gold)))
    choices = [query for query, kinds in seen.items() if len(kinds) == 2]
    kept = spread(choices, len(choices), max(1, limit * len(seen) // len(examples)))
    groups = {query: group for group, query in enumerate(kept)}
    chosen = [example for example in examples if hash(example.text) in groups]
    for example, score in zip(chosen, scores_of(examples, chosen), strict=True):
        yield example, Source(groups[hash(example.text)], "candidate", score=score)


def _found_candidates(chosen: Sequence[Example], limit: int) -> Iterator[tuple[Example, Source]]:
    """Each query's own passage, and those that a search by rare words would offer beside it."""
    passages = list(dict.fromkeys(example.pair for example in chosen))
    holders, relevant = defaultdict(list), defaultdict(set)
    for place, passage in enumerate(passages):
        for word in _words(str(passage)):
            holders[word].append(place)
    for example in chosen:
        relevant[example.text].add(example.pair)
    for group, example in enumerate(spread(chosen, len(chosen), max(1, limit // _CANDIDATES))):
        matches = Counter(dict.fromkeys(range(min(len(passages), 4 * _CANDIDATES)), 0))
        for word in _words(joined(example.text)):
            rarity = round(100 * math.log(len(passages) / (len(holders[word]) or 1)))
            matches.update(dict.fromkeys(holders[word], rarity))
        ranked = (passages[place] for place, _ in matches.most_common())
        others = [passage for passage in ranked if passage not in relevant[example.text]]
        yield example, Source(group, "candidate", score=1)
        for passage in others[: _CANDIDATES - 1]:
            yield example._replace(pair=passage), Source(group, "candidate", score=0)


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+", text.casefold())))
