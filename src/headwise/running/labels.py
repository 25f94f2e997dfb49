"""Notice labels that mean something else than the model's outputs, by which any damage would look like a gain."""

import math
from collections import Counter

from headwise.running.measures import Measures

_STANDARD_ERRORS = 3  # so that a weak model is not blamed on its labels by chance
_FEWEST_TEXTS = 15


def label_mismatch(measures: Measures) -> str | None:
    """A message for the user, if the original model's answers show such labels."""
    usual = measures.usual()[0]
    if usual in ("accuracy", "entity F1") and measures.has_targets:
        return _renumbered_classes(measures)
    texts, answers = measures.texts, measures.originals
    if texts and texts.has_references and len(answers) >= _FEWEST_TEXTS and texts.are_unrelated(answers):
        return (
            "The references do not seem to belong to their examples: what the model writes is as near to those of "
            "other rows. Check their column, order and language, or leave them out."
        )
    if usual == "Spearman" and (measure := measures[usual]).has_labels:
        rows = measure.tallies(measures.originals)
        found = measure.formula(rows, rows.new_ones(len(rows))).item() if len(rows) else 0.0
        if found * math.sqrt(len(rows)) < -100 * _STANDARD_ERRORS:
            return (
                f"The labels run against the model's scores, with a Spearman of {found:.1f}. Give labels in which "
                "higher means what it does to the model, or leave them out."
            )
    return None


def _renumbered_classes(measures: Measures) -> str | None:
    """Match each class to the label that it mostly meets, and see whether that cures most of the errors."""
    pairs: Counter[tuple[int, int]] = Counter()
    for chosen, right in measures.choices(measures.originals, labelled=True):
        pairs.update(zip(chosen.tolist(), right.tolist(), strict=True))
    labels: dict[int, int] = {}
    for (found, label), _ in pairs.most_common():
        if found not in labels and label not in labels.values():
            labels[found] = label
    total, hits = pairs.total(), sum(count for (found, label), count in pairs.items() if found == label)
    matched = sum(pairs[pair] for pair in labels.items())
    gain = matched - len(labels) - hits  # any one example can be matched, so the first of each class proves nothing
    if gain <= max((total - hits) / 2, _STANDARD_ERRORS * math.sqrt(total)):
        return None
    found, label = next(pair for pair in labels.items() if pair[0] != pair[1])
    return (
        f"The labels seem to be numbered differently from the model's classes: it gets {hits / total:.1%} right, and "
        f"would get {matched / total:.1%} if they were renumbered. Label {label} is mostly its class {found} "
        f"({measures.tags.get(found, found)!r}). Renumber the labels, or leave them out."
    )
