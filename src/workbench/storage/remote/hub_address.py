"""Addresses on the Hugging Face Hub, as people write them and as they copy them from a browser.

huggingface_hub has a parser for these only from version 1.18, which cannot be installed beside transformers 4.
What 0.36 has will not do: `RepoUrl` gives no revision or file, and `HfFileSystem.resolve_path` asks the server.
"""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

from workbench.core.errors import ArgumentError

# The first models, such as gpt2, are still found without their owner.
_NAME = r"[\w-][\w.-]*"
_REPOSITORY = rf"(?:(?P<kind>dataset|space|model)s/)?(?P<id>(?:{_NAME}/)?{_NAME})"
_REVISION = r"(?P<revision>refs/(?:pr/\d+|convert/\w+)|[^/]+)"
_PUBLIC_HOST = r"(?i:(?:www\.)?(?:huggingface|hf)\.co)"
_HF_ADDRESS = re.compile(rf"hf://(?:{_PUBLIC_HOST}/)?{_REPOSITORY}(?:@{_REVISION})?(?:/(?P<path>.*)|#.*)?")
_WEB_PATH = re.compile(rf"{_REPOSITORY}(?:/(?:blob|commit|raw|resolve|tree)/{_REVISION}(?:/(?P<path>.*))?)?/?")
_PUBLIC_SITE = rf"https?://{_PUBLIC_HOST}"
_TAGGED = re.compile(rf"(?:hf://|{_PUBLIC_SITE}/)(?P<id>{_NAME}/{_NAME}):(?P<tag>\w+)")


class Address(NamedTuple):
    kind: str  # "model", "dataset" or "space"
    id: str
    revision: str
    path: str

    @property
    def repository(self) -> str:
        return self.id if self.kind == "model" else f"{self.kind}s/{self.id}"

    @property
    def page(self) -> str:
        return f"{constants.ENDPOINT}/{self.repository}"

    def child(self, name: str) -> "Address":
        return self._replace(path=f"{self.path}/{name}".strip("/"))

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return f"hf://{self.repository}{revision}/{self.path}".rstrip("/")


def address_of(url: str) -> Address | None:
    """The parts of an `hf://` address, or of one copied from the Hub's web pages; None for any other URL.

    >>> print(address_of("https://hf.co/org/model/blob/v1/onnx/model.onnx?download=true#L1"))
    hf://org/model@v1/onnx/model.onnx
    """
    if tagged := _TAGGED.fullmatch(url):
        raise ArgumentError(
            f"{url} ends in a tag, as Ollama and llama.cpp write it. "
            f"Name the file: hf://{tagged['id']}/*{tagged['tag']}*.gguf"
        )
    if url.startswith("hf://"):
        match = _HF_ADDRESS.fullmatch(url)
        # Otherwise a stray character in the name would turn the owner into a model, and the name into its file.
        if not match or (match["path"] and not match["revision"] and "/" not in match["id"]):
            raise ArgumentError(f"{url} is not a Hub address. Write hf://owner/name, or hf://owner/name@revision/file.")
        return _address(match, match["path"] or "")
    site = re.match(rf"(?:(?P<public>{_PUBLIC_SITE})|{re.escape(constants.ENDPOINT)})/(?P<path>[^?#]*)", url)
    if site and (match := _WEB_PATH.fullmatch(site["path"])):
        shown = parse_qs(urlsplit(url).query).get("show_file_info")  # the file that the Hub's viewer has open
        return _address(match, shown[0] if shown else unquote(match["path"] or ""))
    if site and site["public"] and not site["path"].startswith("api/"):
        raise ArgumentError(
            f"{site[0]} is not the page of a repository or of a file. Write hf://owner/name, or hf://owner/name/file."
        )
    return None


def _address(match: re.Match[str], path: str) -> Address:
    repository = match["id"].removesuffix(".git")  # as it is cloned
    return Address(match["kind"] or "model", repository, unquote(match["revision"] or "main"), path.strip("/"))
