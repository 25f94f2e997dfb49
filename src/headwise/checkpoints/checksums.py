"""A checksum inside each weights file. Another tool that rewrites the file drops it, so it is never stale."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import BinaryIO

from headwise.checkpoints.sources import read_json
from headwise.models.manifest import INT8_FILE, Manifest

_KEY = "headwise_sha256"
INDEX_FILE = "model.safetensors.index.json"
_MAX_HEADER = 100_000_000  # safetensors' own limit


def float_weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read: the one file, or else the shards that the index names."""
    if (folder / "model.safetensors").exists() or not (folder / INDEX_FILE).exists():
        return [folder / "model.safetensors"]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f'{INDEX_FILE} is damaged: it has no "weight_map"')
    return [folder / name for name in sorted({Path(str(shard)).name for shard in shards.values()})]


def _weight_files(folder: Path, manifest: Manifest) -> list[Path]:
    return list(filter(Path.exists, [folder / INT8_FILE] if manifest.acceleration else float_weight_files(folder)))


def add_checksums(folder: Path, manifest: Manifest) -> None:
    for file in _weight_files(folder, manifest):
        stamped = file.with_suffix(".stamped")
        with file.open("rb") as source, stamped.open("wb") as target:
            header, start = _read_header(source), source.tell()
            header.setdefault("__metadata__", {})[_KEY] = _digest(header, source, manifest)
            text = json.dumps(header, separators=(",", ":")).encode()
            text += b" " * (-len(text) % 8)  # keeps the tensors aligned
            target.write(len(text).to_bytes(8, "little") + text)
            source.seek(start)
            shutil.copyfileobj(source, target)
        stamped.replace(file)


def verify_checksums(folder: Path, manifest: Manifest) -> None:
    """Files that other tools wrote have no checksum, and pass."""
    for file in _weight_files(folder, manifest):
        with file.open("rb") as source:
            header = _read_header(source)
            metadata = header.get("__metadata__")
            if isinstance(metadata, dict) and _KEY in metadata and metadata[_KEY] != _digest(header, source, manifest):
                raise ValueError(
                    f"{file.name} is damaged, or the kept heads in config.json have been changed: the checksum does "
                    "not match. Copy or save the checkpoint again"
                )


def _read_header(source: BinaryIO) -> dict[str, dict[str, object]]:
    size = int.from_bytes(source.read(8), "little")
    try:
        header = json.loads(source.read(size)) if size <= _MAX_HEADER else None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError(f"{Path(source.name).name} is damaged or was not fully downloaded: copy it again")
    return header


def _digest(header: dict[str, dict[str, object]], tensors: BinaryIO, manifest: Manifest) -> str:
    """The kept heads count too: other heads in equal number would fit the shapes, and give wrong answers."""
    layout = {name: entry for name, entry in header.items() if name != "__metadata__"}
    digest = hashlib.sha256(json.dumps([manifest.kept_heads, layout], sort_keys=True, separators=(",", ":")).encode())
    while block := tensors.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()
