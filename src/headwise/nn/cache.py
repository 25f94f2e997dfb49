"""The keys and values that a layer keeps between decoding steps."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from headwise.backends.call import TorchFramework, is_eager, is_transformed
from headwise.masks.layer_settings import check_count
from headwise.masks.shapes import Numbers, element_kind, is_integer
from headwise.nn import contents as held
from headwise.nn.contents import Contents, Tokens  # stored pickles look for them here
from headwise.nn.observers import Pass

_MOST_TAKEN_BACK = 64  # tokens: under a window, a longer call is a prompt and not a draft


class KVCache:
    """The projected keys and values of one layer. Pass the same cache to each of that layer's decoding steps.

    Args:
        fixed: True keeps the first call's keys and values for all later calls, as cross attention needs. False appends
            those of every call. By default a cache is fixed if its first call has a `key` other than its `query`.
        window: hold only this many of the latest keys. Queries then see no farther back than `masks.window(window)`.
    """

    # Defaults, for pickles that lack them too.
    _window: int | None = None
    _before_sliding: Contents | None = None  # with the keys that the last call pushed out, so that it can be taken back
    _has_new_gaps = False

    def __init__(self, *, fixed: bool | None = None, window: int | None = None) -> None:
        if fixed and window is not None:
            raise ValueError("a fixed cache holds all of its memory: pass fixed=True or window, not both")
        self._fixed = fixed
        self._window = None if window is None else check_count(window, "window")
        self._contents: Contents | None = None
        self._owner: int | None = None

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<KVCache of {len(self)} keys{'' if self._window is None else f', in a window of {self._window}'}>"

    def __getstate__(self) -> dict[str, object]:
        # A copy gets no spare room, so it never writes where the original will.
        both = {"_contents": self._contents, "_before_sliding": self._before_sliding}
        trimmed = {name: old and held.without_spare_room(old) for name, old in both.items()}
        return {**self.__dict__, **trimmed, "_owner": None}

    @property
    def window(self) -> int | None:
        return self._window

    @property
    def length(self) -> int:
        """The tokens of the sequence so far, with those that a window has dropped."""
        return (self._first if isinstance(self._first, int) else int(self._first)) + self._count

    @property
    def keys(self) -> Tensor | None:
        """[..., G, K, D], after any norm and rotary embedding; None before the first call."""
        return None if self._contents is None else self._contents.keys.held

    @property
    def values(self) -> Tensor | None:
        """[..., G, K, Dv]; None before the first call."""
        return None if self._contents is None else self._contents.values.held

    def reset(self) -> None:
        """Forget everything, ready for another sequence."""
        self._contents = self._before_sliding = self._owner = None
        self._has_new_gaps = False

    def reorder(self, samples: Numbers) -> None:
        """Make sample i the old sample `samples[i]`, as beam search needs. Samples may repeat or be left out."""
        _check_integers(samples, "reorder")
        if (old := self._before_sliding or self._contents) is None:
            return
        keys = old.keys.held
        if keys.ndim < 4:
            raise ValueError("this cache was filled from unbatched input, so it has no samples to reorder")
        self._hold(held.reordered(old, _indices(samples, "samples", keys.shape[0], keys)))

    def crop(self, length: int) -> None:
        """Go back to the first `length` tokens of the sequence, as after a rejected draft."""
        if not is_integer(length):
            raise TypeError(f"length must be an int; got {type(length).__name__}")
        old = self._to_shorten()
        if not 0 <= length <= self.length:
            raise ValueError(f"expected a length from 0 to the {self.length} tokens so far; got {length}")
        if old is None or length == self.length:
            return
        if length == 0 and old.dropped is not None:
            old = old._replace(dropped=torch.zeros_like(old.dropped))
        first = int(held.first_of(old))
        self._check_fills_window(length, length - first)
        self._hold(held.earliest(old, int(length) - first))

    def keep(self, positions: Numbers) -> None:
        """Keep just the tokens at these places in the sequence, in rising order, as after a tree of drafts.

        They close up, and are then the whole sequence. Their keys stay turned as they were, and the next token takes
        the rotary position after the last of them.
        """
        _check_integers(positions, "keep")
        old = self._to_shorten()
        like = torch.empty(0) if old is None else old.keys.held
        index = _indices(positions, "positions", self.length, like)
        if (index.diff() <= 0).any():
            raise ValueError("expected positions in rising order, with none repeated")
        if old is None or len(index) == 0 or index[-1] == len(index) - 1:
            return self.crop(len(index))
        first = int(held.first_of(old))
        present = index[index >= first] - first
        self._check_fills_window(len(index), len(present))
        self._hold(held.chosen(old, present, len(index) - len(present)))
        self._has_new_gaps = True

    @property
    def _count(self) -> int:
        """As `len`, which would fix a symbolic size at its value."""
        return 0 if self._contents is None else held.count_of(self._contents)

    @property
    def _first(self) -> int | Tensor:
        return 0 if self._contents is None else held.first_of(self._contents)

    @property
    def _next_position(self) -> int | Tensor:
        return 0 if self._contents is None else held.next_position(self._contents)

    def _to_shorten(self) -> Contents | None:
        if self._contents is not None and self._contents.memory:
            raise ValueError("a fixed cache holds a memory and not the steps so far, so it has none to take back")
        return self._before_sliding or self._contents

    def _check_fills_window(self, length: int, present: int) -> None:
        if self._window is not None and present < min(length, self._window):
            raise ValueError(
                f"the next token would need keys that the window of {self._window} has dropped. A cache with a window "
                f"can take back only its last call, of at most {_MOST_TAKEN_BACK} tokens: to go farther, "
                "keep a copy.copy of it"
            )

    def _placed(self, seen: Pass, counts_queries: bool) -> Pass:
        """A pass that is about to be stored, with where it stands in the sequence."""
        length = self.length
        where = length - self._count, length if counts_queries else None, self._has_new_gaps
        return Pass(seen.q, seen.k, seen.mask, seen.options, length > 0, *where)

    def _recall(self, layer: object, key: Tensor | None, value: Tensor | None) -> Contents | None:
        """The fixed contents, if there are any, after checking that they belong to this layer and these inputs."""
        contents = self._contents
        if not torch.compiler.is_compiling() and self._owner not in (None, id(layer)):
            raise ValueError("this cache holds another layer's keys: give each layer a KVCache of its own")
        if contents is None or not contents.memory:
            return None
        if not (_same(key, contents.memory[0]) and _same(value, contents.memory[-1])):
            raise ValueError(
                "this cache holds the fixed memory of its first call, and `key` or `value` differs. Leave them out to "
                "use that memory, call reset() to start on a new one, or make a KVCache(fixed=False) to append"
            )
        return contents

    def _extended(
        self, k: Tensor, v: Tensor, query: Tensor, key: Tensor, value: Tensor, positions: Numbers | None
    ) -> Contents:
        """The contents with k and v added. Until they are stored, the cache reads as before."""
        if self._contents is not None:
            return held.extended(self._contents, k, v, held.given_positions(positions, k))
        keys, values = Tokens(k.contiguous()), Tokens(v.contiguous())
        if not _is_view_of(query, key) if self._fixed is None else self._fixed:
            if self._window is not None:
                raise ValueError(
                    "`key` is not `query`, so this cache would be fixed and has no use for its window: "
                    "make it with fixed=False to append"
                )
            return Contents(keys, values, (key,) if value is key else (key, value))
        dropped = None if self._window is None else torch.zeros((), dtype=torch.int64, device="cpu")
        return Contents(keys, values, (), held.given_positions(positions, k), dropped)

    def _store(self, layer: object, contents: Contents) -> None:
        self._hold(contents)
        if not torch.compiler.is_compiling():
            self._owner = id(layer)
        if self._has_new_gaps:
            self._has_new_gaps = False

    def _hold(self, contents: Contents) -> None:
        if self._window is None:
            self._contents = contents
            return
        is_draft = is_eager(contents.keys.held) and held.count_of(contents) <= self._window + _MOST_TAKEN_BACK
        self._contents = held.latest(contents, self._window, copy=not is_draft)
        self._before_sliding = contents if is_draft else None


def _check_integers(numbers: Numbers, method: str) -> None:
    if element_kind(numbers) not in ("int", "empty"):
        raise TypeError(f"{method} takes integers; got {element_kind(numbers)}")


def _indices(numbers: Numbers, name: str, count: int, like: Tensor) -> Tensor:
    framework = TorchFramework(like)
    index = framework.convert(numbers, name)
    if index.ndim != 1:
        raise ValueError(f"expected one list of {name}; got shape {list(index.shape)}")
    extremes = framework.extremes(index)
    if extremes is not None and (extremes[0] < 0 or extremes[1] >= count):
        raise ValueError(f"expected {name} from 0 to {count - 1}; got {extremes[0]} to {extremes[1]}")
    return index


def _is_view_of(query: Tensor, key: Tensor) -> bool:
    """Whether both are the same elements, as two slices x[:, t : t + 1] are."""
    if key is query or not (is_eager(key) and is_eager(query)) or key.is_meta or is_transformed():
        return key is query
    return key.data_ptr() == query.data_ptr() and key.shape == query.shape


def _same(given: object, held: Tensor) -> bool:
    if given is None or given is held:
        return True
    if not isinstance(given, Tensor) or given.shape != held.shape:
        return False
    if given.dtype != held.dtype or given.device != held.device:
        return False
    if torch.compiler.is_compiling():  # the values are not known yet, so the program compares them as it runs
        torch._check(torch.isclose(given, held, equal_nan=True).all().item())
    if not is_eager(given) or given.is_meta or is_transformed():
        return True
    return torch.equal(given, held) or torch.allclose(given, held, equal_nan=True)


# A cache is a pytree, so that torch.export takes it and gives it back. Saved programs hold these names and contexts.


def _tensors(cache: KVCache) -> dict[str, Any]:
    if cache._contents is None:
        return {}
    keys, values, memory, positions, dropped = cache._contents
    for tokens in (keys, values):
        _pack(tokens.held)
    found = {"keys": keys.held, "values": values.held, "positions": positions, "dropped": dropped}
    found |= dict(zip(("key", "value"), memory, strict=False))
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _pack(tensor: Tensor) -> None:
    """Move a slice of a buffer to memory of its own, or a program traced on it would insist on its strides.

    It stays the same object, which is how `ShapesCollection` knows it.
    """
    if is_eager(tensor) and not is_transformed() and tensor.untyped_storage().nbytes() > tensor.nbytes:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)


def _flatten(cache: KVCache) -> tuple[list[Any], list[Any]]:
    tensors = _tensors(cache)
    return list(tensors.values()), [cache._fixed, cache._window, list(tensors)]


def _flatten_with_keys(cache: KVCache) -> tuple[list[tuple[pytree.KeyEntry, Any]], list[Any]]:
    return [(pytree.GetAttrKey(name), tensor) for name, tensor in _tensors(cache).items()], _flatten(cache)[1]


def _unflatten(tensors: Any, context: list[Any]) -> KVCache:
    fixed, window, names = context
    cache, found = KVCache(fixed=fixed, window=window), dict(zip(names, tensors, strict=True))
    if found:
        memory = tuple(found[name] for name in ("key", "value") if name in found)
        keys, values = Tokens(found["keys"]), Tokens(found["values"])
        cache._contents = Contents(keys, values, memory, found.get("positions"), found.get("dropped"))
    return cache


pytree.register_pytree_node(
    KVCache, _flatten, _unflatten, serialized_type_name="headwise.KVCache", flatten_with_keys_fn=_flatten_with_keys
)
torch.serialization.add_safe_globals([KVCache, Contents, Tokens])  # a saved program holds its example inputs
