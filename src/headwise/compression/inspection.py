"""Before a search: find a model's sublayers, and refuse it unless they can be cut."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from torch import nn

from headwise.compression.options import Options
from headwise.models.adapters.stock import check_stock
from headwise.models.adapters.transformers import models_in
from headwise.models.following.findings import Findings, with_findings
from headwise.models.following.follow import cuttable, noted
from headwise.models.heads import structure_of
from headwise.models.removal import check_cuttable, check_removable
from headwise.models.structure import Structure
from headwise.running.following import followed
from headwise.running.inputs import AnyBatch, checked_batches

_MOST_NAMES = 6


class Inspection(NamedTuple):
    structure: Structure  # of the user's model
    findings: Findings | None  # for a module of the user's own
    source: nn.Module  # the model to copy: the user's, or a copy that has the findings
    batches: Iterable[AnyBatch]  # all of them still


def inspected(model: nn.Module, batches: Iterable[AnyBatch], options: Options) -> Inspection:
    structure, findings, call = structure_of(model), None, None
    model, cuts = structure.model, options.keep != 1
    if options.portable:
        check_stock(structure)
    check_cuttable(structure, [site for site in structure.sites if site.heads and cuts])
    if not models_in(model):
        first = list(islice(stream := checked_batches(batches), 1))
        batches = batches if isinstance(batches, Sequence) else chain(first, stream)
        findings, call = followed(model, first[0]) if first else (None, None)
    if cuts:
        check_removable(structure, call)
    if findings is not None and call is not None and cuts and not options.heads_only:
        findings = cuttable(model, findings, call)
    structure = with_findings(structure, findings)
    check_cuttable(structure, structure.feed_forwards if cuts and not options.heads_only else [])
    return Inspection(structure, findings, model if findings is None else noted(model, findings), batches)


def listed(names: Iterable[str]) -> str:
    """Parameters' names, once for those that differ only in their layer."""
    kinds = list(
        dict.fromkeys(re.sub(r"\b\d+(?=\..*\.)", "*", name.removesuffix(".weight") + ".")[:-1] for name in names)
    )
    return ", ".join(kinds[:_MOST_NAMES]) + ", and others" * (len(kinds) > _MOST_NAMES)
