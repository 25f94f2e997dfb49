"""Find the files of a folder or a hub name, and explain what is wrong with them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headwise.checkpoints.limits import check_counts
from headwise.models.manifest import Manifest, read_manifest
from headwise.support.extras import require
from headwise.support.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_OWN_CODE = (
    "it needs code of its own, which headwise never runs. If you trust that code, open the model in Python through its "
    "own library with trust_remote_code=True, and give that to headwise's functions"
)
_NO_MODEL = (
    "it is not a folder here, and the Hugging Face hub has no such model for you. Check the spelling, and for a "
    "private or gated model run `hf auth login`"
)
_NO_HUB = "it is not a folder here, nor in the download cache, and the hub cannot be reached. Check the network"


def checked_source(source: PathLike) -> str:
    """A folder's full path, or else a name that the hub might have."""
    path = Path(source).expanduser()
    if str(source) and path.is_dir():
        return str(path.resolve())
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file: give the folder that holds config.json and the weights")
    try:
        require("huggingface_hub.utils", "transformers").validate_repo_id(source)
    except ValueError:
        raise FileNotFoundError(
            f"there is no folder {str(source)!r}, and that is not a model's name on the hub"
        ) from None
    return str(source)


def file_of(name: str, filename: str) -> Path | None:
    """Downloaded if need be. None if the model has no such file."""
    try:
        file = require("transformers.utils", "transformers").cached_file(name, filename)
    except (OSError, ValueError):
        return None
    return Path(file) if file else None


def folder_of(name: str, subfolder: str) -> Path:
    """Downloaded if need be. It may not exist."""
    if Path(name).is_dir():
        return Path(name, subfolder)
    hub = require("huggingface_hub", "transformers")
    return Path(hub.snapshot_download(name, allow_patterns=f"{subfolder}/*"), subfolder)


def read_config(name: str) -> "PreTrainedConfig":
    import transformers
    from huggingface_hub.errors import LocalEntryNotFoundError

    if Path(name).is_dir():
        file = Path(name, "config.json")
        if not file.is_file():
            raise FileNotFoundError("it has no config.json: give a folder that a model was saved to")
        if "headwise" in (entries := read_json(file)):
            read_manifest(entries["headwise"])  # a newer format explains whatever else might fail
        if (settings := Path(name, "generation_config.json")).exists():
            read_json(settings)  # transformers would silently generate with other settings
    else:
        check_reachable(name)
    try:
        check_counts(transformers.PreTrainedConfig.get_config_dict(name)[0])
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            raise ConnectionError(_NO_HUB) from error
        raise


def module_manifest(folder: PathLike) -> Manifest | None:
    """None unless the folder holds a module of the user's own."""
    file = Path(folder).expanduser() / "config.json"
    with explaining_failure(str(folder)):
        entry = read_json(file).get("headwise") if file.is_file() else None
        manifest = None if entry is None else read_manifest(entry)
    return None if manifest is None or manifest.module is None else manifest


def read_json(file: Path, kind: type = dict) -> Any:
    try:
        entries = json.loads(file.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} is damaged: it must be JSON in UTF-8 with no BOM ({error})") from None
    if not isinstance(entries, kind):
        raise ValueError(f"{file.name} is damaged: it must be a JSON {'object' if kind is dict else 'list'}")
    return entries


def check_reachable(name: str) -> None:
    """With no network, the hub's client retries for over 20 seconds before it gives up."""
    hub = require("huggingface_hub", "transformers")
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    if isinstance(hub.try_to_load_from_cache(name, "config.json"), str):
        return
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=5)
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise ConnectionError(_NO_HUB) from error
    except (errors.RemoteEntryNotFoundError, errors.OfflineModeIsEnabled, httpx.RequestError):
        pass  # the download may still find the model: by its other files, in the cache, or with more patience
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):  # a mirror's refusal has no narrower class
            raise OSError(_NO_MODEL) from error


@contextmanager
def explaining_failure(what: str) -> Iterator[None]:
    """A bad file can make transformers raise anything at all."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        if isinstance(error, ValueError) and "allow custom code" in str(error):  # it names an argument that we lack
            cause = _OWN_CODE
        elif not isinstance(error, OSError | ValueError):
            cause = f"its files are damaged or do not fit each other ({type(error).__name__}: {cause})"
        kind = (
            type(error) if type(error) in (OSError, FileNotFoundError, PermissionError, ConnectionError) else ValueError
        )
        raise kind(cause if cause.startswith("cannot load ") else f"cannot load {what}: {cause}") from error
