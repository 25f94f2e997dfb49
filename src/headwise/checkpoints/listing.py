"""Each checkpoint lists the files that were written for it, so that saving over it removes those and no others."""

import filecmp
import json
import shutil
from contextlib import suppress
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from headwise.checkpoints.checksums import INDEX_FILE, float_weight_files
from headwise.checkpoints.pipeline_files import PIPELINE_FILES, module_folders
from headwise.checkpoints.sources import read_json
from headwise.models.manifest import ROUNDED_FILES
from headwise.models.saved_code import CODE_FILE

LIST_FILE = "headwise_files.json"

_MOST_SPARE_TOKENS = 256  # a table is often padded to a round size
_MODEL_FILES = ("config.json", "generation_config.json", INDEX_FILE, *ROUNDED_FILES.values(), CODE_FILE)
_PROCESSOR_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
)
_VOCABULARY_FILES = ("vocab.*", "merges.txt", "*.model", "*.spm", "*_tokens*.json", "normalizer.json", "*_templates")


def finish_draft(draft: Path, earlier: Path) -> None:
    """List what is in `draft`, and bring into it all that must outlive `earlier`, the folder that it will replace."""
    written = _names_in(draft)
    if earlier.exists() and any(earlier.iterdir()):
        ours = _written_by_us(earlier)
        # A user's file that was copied into the draft, as a pipeline's folders are, is still the user's.
        copied = {name for name in written - ours if _is_copy(draft / name, earlier / name)}
        # Without a new tokenizer, the earlier one stays if it fits the model, as it may be the only copy.
        is_kept = not any(map(_is_of_processor, written)) and _has_one_vocabulary(draft, earlier)
        kept = set(filter(_is_of_processor, ours)) if is_kept else set()
        written = written - copied | kept
        _carry_over(earlier, draft, {earlier / name for name in (*(ours - kept), LIST_FILE)})
    listed = sorted(name for name in written if (draft / name).exists())
    (draft / LIST_FILE).write_text(json.dumps(listed, indent=2) + "\n", encoding="utf-8")


def _names_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def _written_by_us(folder: Path) -> set[str]:
    """Earlier releases and `save_pretrained` write no list. There, ours are the files that make up the model."""
    with suppress(OSError, ValueError):
        return set(map(str, read_json(folder / LIST_FILE, list)))
    names = {*_MODEL_FILES, *_PROCESSOR_FILES, *PIPELINE_FILES}
    with suppress(ValueError):  # a damaged checkpoint can be saved over
        names |= {file.name for file in float_weight_files(folder)}
    with suppress(ValueError):
        for path in module_folders(str(folder)):
            names |= {path, f"{path}/config.json", f"{path}/model.safetensors"}
    for report in ("pruning", "compression"):
        with suppress(OSError, ValueError):
            if read_json(folder / f"{report}.json").keys() >= {"model", "speedup"}:
                names |= {f"{report}.json", f"{report}.png"}
    return names


def _has_one_vocabulary(*folders: Path) -> bool:
    one, other = (read_json(folder / "config.json") for folder in folders)
    spare = abs((one.get("vocab_size") or 0) - (other.get("vocab_size") or 0))
    return one.get("model_type") == other.get("model_type") and spare <= _MOST_SPARE_TOKENS


def _is_of_processor(name: str) -> bool:
    return name in _PROCESSOR_FILES or any(fnmatch(name.partition("/")[0], each) for each in _VOCABULARY_FILES)


def _is_copy(new: Path, old: Path) -> bool:
    return new.is_file() and old.is_file() and filecmp.cmp(new, old, shallow=False)


def _carry_over(source: Path, target: Path, outdated: set[Path]) -> None:
    """Link or copy all but `outdated`. An entry whose name is taken becomes NAME.earlier."""
    for old in source.iterdir():
        new = target / old.name
        if old.is_dir() and not old.is_symlink():
            new = new if new.is_dir() else _free_name(old, new)
            is_needed = new.exists() or old not in outdated
            new.mkdir(exist_ok=True)
            _carry_over(old, new, outdated)
            shutil.copystat(old, new)
            if not is_needed and not any(new.iterdir()):
                new.rmdir()
        elif old not in outdated and not _is_copy(new, old):
            new = _free_name(old, new)
            try:
                new.symlink_to(old.readlink()) if old.is_symlink() else new.hardlink_to(old)
            except OSError:
                shutil.copy2(old, new, follow_symlinks=False)


def _free_name(old: Path, new: Path) -> Path:
    if not new.exists():
        return new
    names = (f"{old.name}.earlier{number if number > 1 else ''}" for number in count(1))
    return new.with_name(next(name for name in names if not old.with_name(name).exists()))
