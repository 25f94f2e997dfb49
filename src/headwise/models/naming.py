"""Name stacks of attention layers from their modules' paths. This imports no framework, as MLX shares it."""

import re
from collections.abc import Sequence

_CROSS = re.compile(r"cross|encdec|encoder_attn|src_attn|xattn", re.IGNORECASE)


def stack_names(paths: Sequence[str], crosses: Sequence[bool]) -> list[str]:
    """A stack is the self or the cross attention of one list of layers."""
    keys = [(layer_list(path), cross) for path, cross in zip(paths, crosses, strict=True)]
    stacks = list(dict.fromkeys(keys))
    if len(stacks) == 1:
        return [""] * len(paths)
    names = {}
    for place, cross in stacks:
        side = next((part for part in place if part in ("encoder", "decoder")), "")
        names[place, cross] = "cross" if cross else "decoder" if (place, True) in stacks else side
    if "" in names.values() or len(set(names.values())) < len(stacks):
        places = {place for place, _ in stacks}
        for place, cross in stacks:
            # Unnumbered layers go by the path of the first.
            prefix = _shortest_prefix(place, places) or (paths[keys.index((place, cross))],)
            names[place, cross] = ".".join((*prefix, "cross") if cross and place else prefix)
    return [names[key] for key in keys]


def layer_list(path: str) -> tuple[str, ...]:
    """The path of the numbered list that holds this module. Unnumbered layers share a list."""
    parts = path.split(".")
    for depth, part in enumerate(parts):
        if part.isdigit() and depth:
            return tuple(parts[:depth])
    return tuple(part for part in parts[:1] if part in ("encoder", "decoder"))


def is_named_cross(path: str) -> bool:
    within_layer = path.split(".")[len(layer_list(path)) :]
    return any(map(_CROSS.search, within_layer[-2:]))


def _shortest_prefix(place: tuple[str, ...], places: set[tuple[str, ...]]) -> tuple[str, ...]:
    for length in range(1, len(place)):
        if not any(other[:length] == place[:length] for other in places - {place}):
            return place[:length]
    return place
