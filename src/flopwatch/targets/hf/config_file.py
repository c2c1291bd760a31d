"""Finds, reads and checks a config.json: a file, a folder or a hub id. Needs no torch and no model library."""

from __future__ import annotations

import json
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from flopwatch.errors import InputError
from flopwatch.files import check_name, will_read

CONFIG, INDEX = "config.json", "model_index.json"
"""A model's file, and that of a diffusers pipeline."""
MAX_FILE_BYTES = 32 * 2**20
_OR_LOCAL = "or point hf: at a local config.json"
# Each of these makes Python objects, which the meta device does not make free.
LAYERS = re.compile(r"(^|_)(layers?|depths?|blocks)$")
_LIMITS = ((LAYERS, 10_000), (re.compile(r"(^|_)experts$"), 100_000), (re.compile(r"^num_labels$"), 1_000_000))
_SIZE = re.compile(r"^(hidden|vocab|intermediate)_size$|^num_(hidden_layers|attention_heads)$|^n_(layer|embd|head)$")


def locate(name: str) -> Path:
    """The path of the configuration, which is fetched, alone, if `name` is a hub id."""
    check_name(name, "read")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if found := beside(name, CONFIG) or beside(name, INDEX):
            return found
        raise InputError(f"The folder {name} has no config.json. Name the folder or file that holds the config.")
    if os.path.isfile(path):
        return path
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+(/\w[\w.-]*)?)?(@[\w./-]+)?", name):
        raise InputError(f"There is no file or folder {name}. Give a path that exists, or a hub id: hf:OWNER/MODEL.")
    try:
        return _fetch(name)
    except _NoSuchFileError:
        if index := beside(name, INDEX):
            return index
        raise


def beside(name: str, file: str) -> Path | None:
    """Another file, by its path from the folder that holds the configuration of `name`. None if there is none."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        found = (path if os.path.isdir(path) else path.parent) / file
        return found if os.path.isfile(found) else None
    try:
        return _fetch(name, file)
    except _NoSuchFileError:
        return None


def is_diffusers(fields: dict[str, Any]) -> bool:
    return "_class_name" in fields and ("_diffusers_version" in fields or "model_type" not in fields)


def read(path: Path, name: str) -> dict[str, Any]:
    will_read(path, "the config")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is past the limit of {MAX_FILE_BYTES >> 20} MiB. Name the model's config.json.")
        # Given bytes, the decoder honours a byte order mark, for UTF-16 too.
        fields = json.loads(path.read_bytes(), object_hook=_special_float)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file's permissions.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The config of {name} is not valid JSON ({error}). Repair it, or fetch it again.") from None
    if not isinstance(fields, dict):
        raise InputError(f"The config of {name} is not a JSON object. Name the model's config.json.")
    return fields


def check_sizes(name: str, fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, dict):
            check_sizes(name, value)
        sizes = value if isinstance(value, list) and "depth" in key else [value]
        for size in (size for size in sizes if isinstance(size, int | float)):
            if _SIZE.search(key) and size < 1:
                raise InputError(f"{name} has {key} = {size}, which must be 1 or more. Change it with --set {key}=N.")
            for pattern, limit in _LIMITS:
                if pattern.search(key) and size > limit:
                    raise InputError(
                        f"{name} has {key} = {size:,}, past the limit of {limit:,}. Lower it with --set {key}=N."
                    )


def check_types(name: str, fields: dict[str, Any]) -> None:
    """The fields that choose the class, and the sizes, which Transformers 4 does not check."""
    for key, value in fields.items():
        if key == "architectures":
            fits = isinstance(value, list) and all(isinstance(each, str) for each in value)
            wanted = 'a list of class names, such as ["LlamaForCausalLM"]'
        elif key == "auto_map":
            classes = value.items() if isinstance(value, dict) else [("AutoConfig", value is None)]
            fits = all(isinstance(each, str) for auto, each in classes if auto.startswith(("AutoConfig", "AutoModel")))
            wanted = 'an object of class names, such as {"AutoConfig": "configuration.MyConfig"}'
        else:
            # Some models have one for each stage, or for each of their parts.
            fits = not _SIZE.search(key) or type(value) in (int, list, tuple, dict)
            wanted = "a whole number"
        if value is not None and not fits:
            raise InputError(
                f"The config of {name} is not valid: {key} is {value!r:.60}, and must be {wanted}. "
                "Repair that field, or override it with --set."
            )


def check_early(target: str, settings: dict[str, Any]) -> None:
    """What can be refused of a local `hf:` target before the slow imports. A setting may mend any field."""
    source = target.removeprefix("hf:")
    if source == target or not os.path.exists(os.path.expanduser(source)):
        return
    fields = read(locate(source), target)
    check_sizes(target, settings or fields)


def _special_float(fields: dict[str, Any]) -> Any:
    """Transformers writes infinity as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


class _NoSuchFileError(InputError):
    """The repository may have other files, on the hub or in the cache."""


def _fetch(name: str, file: str = CONFIG) -> Path:
    from huggingface_hub import errors, hf_hub_download

    place, _, revision = name.partition("@")
    parts = place.split("/")
    repository, file = "/".join(parts[:2]), posixpath.normpath("/".join([*parts[2:], file]))
    if file.startswith(".."):
        raise _NoSuchFileError(f"{file} is outside {repository}.")
    kind = InputError
    try:
        cached_only = not _hub_answers(repository, file, revision or None)
        return Path(hf_hub_download(repository, file, revision=revision or None, local_files_only=cached_only))
    except errors.GatedRepoError:
        problem = (
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository} and run `hf auth login`"
        )
    except errors.RevisionNotFoundError:
        problem = f"{repository} has no revision {revision!r}. Check the branch, tag or commit"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"There is no folder or hub model {repository}. Check the name, run `hf auth login` if it is private"
    except errors.LocalEntryNotFoundError as error:
        kind, problem = _NoSuchFileError, _unreachable(repository, error.__cause__)
    except errors.EntryNotFoundError:
        kind = _NoSuchFileError
        problem = f"{repository} has no {file}, so it is no Transformers or diffusers model. Name its base model"
    except PermissionError as error:
        problem = f"Cannot write the hub's cache at {error.filename}. Set HF_HOME to a folder of your own"
    except Exception as error:  # Which HTTP library raises here depends on the client's release.
        problem = _unreachable(repository, error)
    raise kind(f"{problem}, {_OR_LOCAL}.")


def _hub_answers(repository: str, file: str, revision: str | None) -> bool:
    """One try, since with no network a download retries in silence for most of a minute."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repository, file, revision=revision)
    try:
        get_hf_file_metadata(url)
    except Exception as error:
        return isinstance(error, errors.HfHubHTTPError)
    return True


def _unreachable(repository: str, cause: BaseException | None) -> str:
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"The hub refused {repository} (HTTP {status}). Check the name and your access (`hf auth login`)"
    if status is not None:
        return f"The hub could not serve {repository} (HTTP {status}). Try again later"
    return f"Cannot reach the hub, and {repository} is not in its cache. Check the network and HF_HUB_OFFLINE"
