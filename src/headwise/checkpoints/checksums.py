"""Checksums inside each weights file. Another tool that rewrites the file drops them, so they are never stale."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from zlib_ng.zlib_ng import crc32

from headwise.checkpoints.sources import read_json
from headwise.models.manifest import Manifest

INDEX_FILE = "model.safetensors.index.json"

_KEY = "headwise_crc32"  # that of the description, and then each tensor's, in the order of their names
_FORMER_KEY = "headwise_sha256"  # of the description and all of the data
_MAX_HEADER = 100_000_000  # safetensors' own limit
_BLOCK = 1 << 20


def float_weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read: the one file, or else the shards that the index names."""
    if (folder / "model.safetensors").exists() or not (folder / INDEX_FILE).exists():
        return [folder / "model.safetensors"]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f'{INDEX_FILE} is damaged: it has no "weight_map"')
    return [folder / name for name in sorted({Path(str(shard)).name for shard in shards.values()})]


def add_checksums(file: Path, manifest: Manifest) -> None:
    stamped = file.with_suffix(".stamped")
    with file.open("rb") as source, stamped.open("wb") as target:
        metadata, layout = _read_header(source)
        start = source.tell()
        sums = [_crc([_description(layout, manifest)]), *(crc for _, crc in _tensor_sums(source, layout))]
        text = json.dumps({"__metadata__": metadata | {_KEY: " ".join(sums)}} | layout, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)  # keeps the tensors aligned
        target.write(len(text).to_bytes(8, "little") + text)
        source.seek(start)
        shutil.copyfileobj(source, target)
    stamped.replace(file)


class Checksums:
    """Those of one file. Its header is checked at once, and each tensor when it is read. Other tools' files pass."""

    def __init__(self, file: Path, manifest: Manifest) -> None:
        self._file, self._sums = file, {}
        with file.open("rb") as source:
            metadata, self._layout = _read_header(source)
            self._start, description = source.tell(), _description(self._layout, manifest)
            if _KEY in metadata:
                first, *sums = str(metadata[_KEY]).split(" ")
                self._require(first == _crc([description]) and len(sums) == len(self._layout))
                self._sums = dict(zip(sorted(self._layout), sums, strict=True))
                size = self._start + max((entry["data_offsets"][1] for entry in self._layout.values()), default=0)
                if (found := file.stat().st_size) < size:
                    raise ValueError(
                        f"{file.name} is damaged or was not fully downloaded: it ends after {found:,} of its {size:,} "
                        "bytes, so the checksum does not match. Copy it again"
                    )
            elif _FORMER_KEY in metadata:
                digest = hashlib.sha256(description)
                for block in _blocks(source, file.stat().st_size):
                    digest.update(block)
                self._require(metadata[_FORMER_KEY] == digest.hexdigest())

    def check(self, name: str, data: Any) -> None:
        """`data` is a buffer with the bytes of that tensor."""
        self._require(not self._sums or self._sums[name] == _crc([data]))

    def check_all(self) -> None:
        """For a file that another library will read."""
        with self._file.open("rb") as source:
            source.seek(self._start)
            self._require(not self._sums or self._sums == dict(_tensor_sums(source, self._layout)))

    def _require(self, matches: bool) -> None:
        if not matches:
            raise ValueError(
                f"{self._file.name} is damaged, or the kept heads in config.json have been changed: the checksum does "
                "not match. Copy or save the checkpoint again"
            )


def _read_header(source: BinaryIO) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata, and each tensor's type, shape and place."""
    size = int.from_bytes(source.read(8), "little")
    try:
        header = json.loads(source.read(size)) if size <= _MAX_HEADER else None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError(f"{Path(source.name).name} is damaged or was not fully downloaded: copy it again")
    metadata = header.pop("__metadata__", None)
    return metadata if isinstance(metadata, dict) else {}, header


def _description(layout: dict[str, Any], manifest: Manifest) -> bytes:
    """The kept heads count too: other heads in equal number would fit the shapes, and give wrong answers."""
    own = [] if manifest.module is None else [manifest.module, manifest.widths, manifest.acceleration]
    short = [manifest.short_heads] if manifest.short_heads else []
    return json.dumps([manifest.kept_heads, layout, *own, *short], sort_keys=True, separators=(",", ":")).encode()


def _tensor_sums(source: BinaryIO, layout: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """`source` stands at the start of the data."""
    data = source.tell()
    for name in sorted(layout):
        start, stop = layout[name]["data_offsets"]
        source.seek(data + start)
        yield name, _crc(_blocks(source, stop - start))


def _blocks(source: BinaryIO, size: int) -> Iterator[bytes]:
    return (source.read(min(_BLOCK, size - done)) for done in range(0, size, _BLOCK))


def _crc(blocks: Iterable[Any]) -> str:
    """zlib-ng's CRC-32 is zlib's, but keeps up with memory."""
    crc = 0
    for block in blocks:
        crc = crc32(block, crc)
    return f"{crc:08x}"
