"""Repositories on the Hugging Face Hub. Every file of a store comes from one commit."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from huggingface_hub import HfApi, constants, get_token, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from workbench.core.errors import AccessError, ArgumentError, NotFoundError, WorkbenchError
from workbench.core.folders import Folder
from workbench.core.names import close_matches, natural_sorted
from workbench.core.parallel import in_parallel
from workbench.core.progress import Progress
from workbench.core.sources import ByteSource, FileSource, changed
from workbench.core.text import printable, public_url, some
from workbench.storage.files import File
from workbench.storage.remote import client
from workbench.storage.remote.client import Reply, TransientError, UnreachableError
from workbench.storage.remote.http import DeniedError, HttpSource
from workbench.storage.remote.hub_address import Address
from workbench.storage.remote.hub_progress import progress_options

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_LISTING_TIMEOUT = 30  # seconds
_NOT_WEIGHTS = (".json", ".txt", ".md", ".model", ".jinja")


def _authorisation(token: str | bool | None) -> dict[str, str]:
    """Looked up for each request, so that a saved login never travels inside a pickled store."""
    if token is True or (token is None and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
        token = get_token()
    return {"Authorization": f"Bearer {token}"} if token else {}


def _refusal(address: Address, reply: Reply) -> WorkbenchError:
    code, repository = reply.headers.get("X-Error-Code"), address._replace(path="", revision="main")
    if code == "GatedRepo":
        return DeniedError(f"{repository} is gated. Ask for access at {address.page}, then {_LOG_IN}.")
    if code == "RevisionNotFound":
        return NotFoundError(f"{repository} has no branch, tag or commit called {address.revision!r}.")
    if code == "RepoNotFound" or (not address.path and reply.status in (401, 404)):
        advice = f"Check its spelling; if it is private, {_LOG_IN}.{_if_file(address)}"
        return NotFoundError(f"{repository} does not exist on the Hub. {advice}")
    if reply.status == 404:
        return NotFoundError(f"{address} does not exist on the Hub.")
    if reply.status in (401, 403):
        return DeniedError(f"The Hub refuses {address} (status {reply.status}). Check your access, and {_LOG_IN}.")
    return AccessError(f"The Hub answered {address} with status {reply.status}.")


def _if_file(address: Address) -> str:
    """hf://gpt2/model.safetensors reads as an owner and a name."""
    first, _, second = address.id.partition("/")
    is_like_file = not address.path and second.endswith((".safetensors", ".bin", ".h5", ".msgpack", ".onnx"))
    return f" For a file of a model with no owner, write hf://{first}@main/{second}." if is_like_file else ""


class HubSource(HttpSource):
    _url_names_version = True  # by its commit

    def __init__(self, address: Address, commit: str, token: str | bool | None) -> None:
        self._address, self._commit, self._token = address, commit, token
        super().__init__(f"{address.page}/resolve/{commit}/{quote(address.path)}", {}, str(address))

    def _private_headers(self) -> Mapping[str, str]:
        return _authorisation(self._token)

    def _refusal(self, reply: Reply) -> WorkbenchError:
        return _refusal(self._address, reply)

    def download(self) -> Path:
        address = self._address
        # By the revision's name, not by commit, so that the cache can answer for that name offline.
        options = {"repo_type": address.kind, "revision": address.revision, "endpoint": constants.ENDPOINT}
        try:
            with Progress(f"Downloading {printable(address.path, 60)}", self.size) as progress:
                options |= progress_options(progress)
                path = Path(hf_hub_download(address.id, address.path, token=self._token, **options))
        except Exception as error:  # its exception types differ between versions
            raise AccessError(f"Could not download {address}: {error}") from error
        if self._commit not in path.parts:
            raise changed(self.name)
        return path


@dataclass(frozen=True)
class HubFolder(Folder):
    address: Address
    commit: str
    files: frozenset[str]  # of the whole repository
    token: str | bool | None
    _sources: dict[str, ByteSource]
    is_from_cache: bool = False  # `files` are then only those that were downloaded
    remote = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(self.address)

    @property
    def searched(self) -> str:
        return f"the cached copy of {self.name} (the Hub gave no answer)" if self.is_from_cache else self.name

    @property
    def parent(self) -> "HubFolder | None":
        above = self.address._replace(path=self.address.path.rpartition("/")[0])
        return replace(self, address=above) if self.address.path else None

    def __repr__(self) -> str:
        return f"HubFolder({self.name})"  # without the token

    def entries(self) -> list[str]:
        prefix = f"{self.address.path}/".lstrip("/")
        inside = (path.removeprefix(prefix).partition("/") for path in self.files if path.startswith(prefix))
        return sorted({name + slash for name, slash, _ in inside})

    def _source(self, name: str) -> ByteSource:
        address = self.address.child(name)
        if address.path not in self.files:
            raise NotFoundError(f"{address} does not exist on the Hub.")
        cached = try_to_load_from_cache(address.id, address.path, revision=self.commit, repo_type=address.kind)
        if isinstance(cached, str):
            return FileSource(cached)
        if address.path not in self._sources:
            self._sources[address.path] = HubSource(address, self.commit, self.token)
        return self._sources[address.path]

    def _subfolder(self, name: str) -> "HubFolder":
        return replace(self, address=self.address.child(name))


class _Contents(NamedTuple):
    commit: str
    files: frozenset[str]
    is_from_cache: bool = False


def _list_on_hub(root: Address, token: str | bool | None) -> _Contents:
    if constants.HF_HUB_OFFLINE:
        raise UnreachableError("HF_HUB_OFFLINE is set.")
    try:
        info = HfApi(token=token).repo_info(
            root.id, repo_type=root.kind, revision=root.revision, timeout=_LISTING_TIMEOUT
        )
    except HFValidationError as error:
        raise ArgumentError(f"{root} is not a Hub address: {error}") from None
    except HfHubHTTPError as error:
        reply = Reply(error.response.status_code, error.response.headers, None, root.page)
        client.raise_if_transient(reply)
        raise _refusal(root, reply) from None
    except Exception as error:  # its HTTP library, and so the types of its errors, differ between versions
        raise UnreachableError(_why_unreachable(error)) from None
    if not info.sha:
        raise UnreachableError(f"{public_url(constants.ENDPOINT)} does not answer as the Hub does.")
    return _Contents(info.sha, frozenset(sibling.rfilename for sibling in info.siblings or ()))


def _why_unreachable(error: Exception) -> str:
    host = client.origin(constants.ENDPOINT).host
    if "CERTIFICATE_VERIFY_FAILED" in repr(error):
        return f"Cannot reach {host}: {client.UNTRUSTED}."
    if isinstance(error, ValueError | KeyError | TypeError):
        return f"{host} does not answer as the Hub does ({type(error).__name__})."
    return f"Cannot reach {host} ({type(error).__name__}), so you may be offline."


def _list_in_cache(address: Address) -> _Contents | None:
    """What the cache has of the repository, if that includes weights at the address."""
    try:
        # With every file ignored, a snapshot that was downloaded only in part is accepted.
        snapshot = Path(
            snapshot_download(
                address.id,
                repo_type=address.kind,
                revision=address.revision,
                local_files_only=True,
                ignore_patterns="*",
            )
        )
    except LocalEntryNotFoundError:
        return None
    files = frozenset(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
    wanted = (path for path in files if fnmatch.fnmatchcase(path, f"{address.path}*"))
    if any(address.path or not path.endswith(_NOT_WEIGHTS) for path in wanted):
        return _Contents(snapshot.name, files, is_from_cache=True)
    return None


def _list(address: Address, token: str | bool | None) -> _Contents:
    """The Hub's answer. Where it gives none, the cache's, without waiting for another try."""
    try:
        return _list_on_hub(address._replace(path=""), token)
    except (UnreachableError, TransientError) as error:
        if cached := _list_in_cache(address):
            return cached
        if isinstance(error, TransientError):
            raise
        raise UnreachableError(
            f"{error} {address} is not in the Hub cache either: store.download() keeps a model for offline use."
        ) from None


def locate(address: Address, options: Mapping[str, Any]) -> list[File | Folder]:
    if unknown := options.keys() - {"token"}:
        raise ArgumentError(f'For the Hub, storage_options takes only "token", not {sorted(unknown)}.')
    token = options.get("token")
    commit, files, is_from_cache = client.with_retries(lambda: _list(address, token), str(address))
    return _pick(HubFolder(address._replace(path=""), commit, files, token, {}, is_from_cache), address.path)


def _pick(root: HubFolder, path: str) -> list[File | Folder]:
    """The file or folder at `path`, or all that it matches as a glob."""
    if not path:
        return [root]
    folders = {file[: slash.start()] for file in root.files for slash in re.finditer("/", file)}
    known = root.files | folders
    same_depth = (name for name in known if name.count("/") == path.count("/") or "**" in path)
    paths = (
        [path] if path in known else natural_sorted([name for name in same_depth if fnmatch.fnmatchcase(name, path)])
    )
    if not paths:
        close = close_matches(path, sorted(known))
        hint = f"Did you mean {some(close)}?" if close else f"It has {some(root.entries(), 12)}."
        raise NotFoundError(f"{root.name} has no file {path!r}. {hint}")

    def place(path: str) -> File | Folder:
        parent, _, name = path.rpartition("/")
        return (
            root.subfolder(path) if path in folders else File.inside(root.subfolder(parent) if parent else root, name)
        )

    return in_parallel(place, paths, remote=True)
