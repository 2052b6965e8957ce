"""Getting checkpoints from Hugging Face, or from its cache when offline."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from glob import escape
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.config.model_files import (
    ADAPTER,
    ADAPTER_CONFIG,
    DESCRIPTIVE,
    GGUF,
    INDEX,
    LICENCES,
    NO_WEIGHTS,
    SETTINGS,
    TORCH_WEIGHTS,
    WEIGHT_NAMES,
    WEIGHTS,
    external_names,
    is_index,
    is_within,
    matching,
    named_base,
    unknown_merge,
    weight_files,
)

_TIMEOUT_SECONDS = 10


def _explain_missing_file(repository: str, file: str) -> str:
    if file == "config.json" and "gguf" in repository.lower():
        return f"{repository} {GGUF}"
    if file == "config.json":
        return (
            f"{repository} has no config.json. If it is an adapter, name it as `adapter`, and its"
            " base as `checkpoint`. If it holds GGUF files, use the float checkpoint."
        )
    if file == ADAPTER_CONFIG:
        return f"{repository} has no {file}. Name a PEFT adapter as `adapter`."
    return f"{repository} lacks a file that the entry needs. Check its name and `path`."


@contextmanager
def explain_errors(repository: str, revision: str | None, file: str = "") -> Iterator[None]:
    """Turn the Hugging Face client's errors into a `BuildError` that names the cause and fix."""
    try:
        yield
    except Exception as error:
        causes = (error, error.__cause__)
        responses = (getattr(cause, "response", None) for cause in causes)
        statuses = {response.status_code for response in responses if response is not None}
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            message = (
                f"{repository} is gated. Accept its licence at https://huggingface.co/{repository},"
                " then run `hf auth login` or set HF_TOKEN."
            )
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{repository} has no revision '{revision}'. Correct or remove `revision`."
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            message = _explain_missing_file(repository, file)
        elif statuses & {401, 403, 404} or isinstance(error, errors.HFValidationError):
            message = (
                f"The checkpoint '{repository}' is neither a folder here nor a Hugging Face model"
                " that you can read. Check the name; for a private or gated model, get access at"
                f" https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN."
            )
        elif isinstance(error, OSError) and error.filename:
            raise
        else:
            message = (
                f"Cannot get {repository} from Hugging Face ({type(error).__name__}), and the cache"
                " does not hold it. Check the network, or set `checkpoint` to a folder."
            )
        raise BuildError(message) from error


def download(repository: str, revision: str | None, file: str) -> Path:
    """Fetch one file into Hugging Face's cache, and return its path there."""
    with explain_errors(repository, revision, file):
        return Path(
            hub.hf_hub_download(repository, file, revision=revision, etag_timeout=_TIMEOUT_SECONDS)
        )


def resolve_commit(repository: str, revision: str | None, file: str = "config.json") -> str:
    """Return the commit that `revision` names. It fails if the files themselves cannot be read."""
    return download(repository, revision, file).parents[file.count("/")].name


def check_access(repository: str, revision: str | None) -> None:
    """Ask the server itself: a cached config.json says nothing of access to the weights."""
    if constants.HF_HUB_OFFLINE:
        resolve_commit(repository, revision)
        return
    with explain_errors(repository, revision):
        url = hub.hf_hub_url(repository, "config.json", revision=revision)
        hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)


def download_if_present(repository: str, commit: str, file: str) -> bool:
    """Fetch a file that the repository may lack. Return false if, offline, that stays unknown."""
    if hub.try_to_load_from_cache(repository, file, revision=commit) is not None:
        return True  # the cache also knows which files do not exist
    with explain_errors(repository, commit, file):
        try:
            hub.hf_hub_download(repository, file, revision=commit, etag_timeout=_TIMEOUT_SECONDS)
        except errors.EntryNotFoundError as error:
            return isinstance(error, errors.RemoteEntryNotFoundError)
    return True


def find_cached(repository: str, revision: str | None, file: str = "config.json") -> Path | None:
    """Return the folder in which the cache has the model, perhaps in part. Nothing is fetched."""
    cached = hub.try_to_load_from_cache(repository, file, revision=revision)
    return Path(cached).parent if isinstance(cached, str) else None


def _find_weights(repository: str, commit: str) -> tuple[str, int]:
    """Return the name and the size of the file that holds or lists a repository's weights."""
    with explain_errors(repository, commit):
        for name in WEIGHT_NAMES:
            cached = hub.try_to_load_from_cache(repository, name, revision=commit)
            if isinstance(cached, str):
                return name, Path(cached).stat().st_size
        for name in WEIGHT_NAMES:
            with suppress(errors.RemoteEntryNotFoundError):
                url = hub.hf_hub_url(repository, name, revision=commit)
                return name, hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size or 0
    raise BuildError(f"{repository} {NO_WEIGHTS}")


def require_weights(repository: str, commit: str) -> None:
    """Refuse a repository that has no weights, without downloading any."""
    _find_weights(repository, commit)


def measure_weights(repository: str, commit: str) -> int:
    """Return the bytes of a checkpoint's weights, without downloading any."""
    name, size = _find_weights(repository, commit)
    if not is_index(Path(name)):
        return size
    index = files.read_json(download(repository, commit, name))
    return int(index.get("metadata", {}).get("total_size", 0))


def find_bare_adapter(repository: str) -> Path | None:
    """Return the cached folder of a repository that has an adapter and no model of its own."""
    if find_cached(repository, None):
        return None
    try:
        download(repository, None, "config.json")
    except BuildError as error:
        try:
            return download(repository, None, ADAPTER_CONFIG).parent
        except BuildError:
            raise error from None
    return None


def _is_damaged(cached: Path) -> bool:
    """Tell whether a cached file's content differs from the hash that names it.

    The cache names a file by its SHA-256, or by git's hash of it.
    """
    name = cached.readlink().name if cached.is_symlink() else ""
    if re.fullmatch("[0-9a-f]{40}", name):
        data = cached.read_bytes()
        return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest() != name
    return bool(re.fullmatch("[0-9a-f]{64}", name)) and files.sha256(cached) != name


def _shards(folder: Path) -> list[str]:
    """Return the shards that the index names, and that the usual patterns did not bring."""
    names = (os.path.relpath(path, folder) for path in weight_files(folder)[1:])
    return [n for n in names if is_within(n) and not fnmatch(n, WEIGHTS[0])]


def _refuse_leftover_adapter(repository: str, folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).is_file():
        base = named_base(folder)
        if base and base.casefold() != repository.casefold():
            raise BuildError(unknown_merge(repository, base))


def fetch(
    *,
    repository: str,
    commit: str,
    weights: bool = False,
    file: str | None = None,
    adapter: bool = False,
    further_files: tuple[str, ...] = (),
    output: Path,
) -> None:
    """Fetch a checkpoint or an adapter, or else the model `file` with its data and licences.

    They are hard links into the cache where that is possible, so damage to one is damage to both.
    """

    def snapshot(*patterns: str) -> Path:
        skipped = None if file or "/" in "".join(patterns) else "*/*"
        with explain_errors(repository, commit):
            return Path(
                hub.snapshot_download(
                    repository, revision=commit, allow_patterns=[*patterns], ignore_patterns=skipped
                )
            )

    patterns: tuple[str, ...]
    if adapter:
        patterns = (*SETTINGS, *ADAPTER)
    elif file:
        patterns = LICENCES
    elif weights:
        patterns = (*DESCRIPTIVE, *WEIGHTS)
    else:
        patterns = DESCRIPTIVE
    patterns += further_files
    first = ADAPTER_CONFIG if adapter else "config.json"
    if weights and not (file or adapter):
        _refuse_leftover_adapter(repository, snapshot("config.json", ADAPTER_CONFIG))
    nested = [pattern for pattern in patterns if "/" in pattern]
    cached = snapshot(*(p for p in patterns if p not in nested), *([escape(file)] if file else []))
    if nested:  # apart, or the other patterns would match in every folder
        snapshot(first, *nested)  # the client warns if nothing matches
    if weights and not (file or adapter or matching(cached, ["model.safetensors", INDEX])):
        snapshot(first, *TORCH_WEIGHTS)  # only then, since many repositories have both kinds
        patterns = (*patterns, *TORCH_WEIGHTS)
    wanted = {path.relative_to(cached).as_posix(): path for path in matching(cached, patterns)}
    model = cached / (file or first)
    if not model.is_file():
        raise BuildError(
            f"{repository} has no file {file or model.name}. Correct `checkpoint` or `path`; the"
            f" files are listed at https://huggingface.co/{repository}/tree/{commit}."
        )
    if file:
        if data := external_names(model):
            inside = posixpath.dirname(file)
            snapshot(*(escape(posixpath.normpath(posixpath.join(inside, n))) for n in data))
        wanted |= {name: model.parent / name for name in (model.name, *data)}
    elif weights and (shards := _shards(cached)):
        snapshot(*map(escape, shards))
        wanted |= {name: cached / name for name in shards}
    for name, path in wanted.items():
        if path.is_file() and _is_damaged(path):
            with explain_errors(repository, commit):
                remote = path.relative_to(cached).as_posix()
                hub.hf_hub_download(repository, remote, revision=commit, force_download=True)
        if path.is_file():
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            files.link(path, output / name)
