"""Why a file is not a checkpoint, and the way out."""

import re
import zlib
from collections.abc import Collection

from workbench.core.text import byte_size, printable, some
from workbench.storage import zips
from workbench.storage.files import File

JOBLIB = (
    "a joblib file, which is not supported. If you trust it, load it with joblib.load, write the result with "
    "pickle.dump, and open that"
)
_CORE_ML = (
    "a Core ML model, which is not supported. Open the checkpoint that it was converted from. For an .mlpackage, "
    "coremltools.optimize.coreml.get_weights_metadata(model, 0) gives each weight's array as .val, and wb.open() "
    "takes a dict of those"
)
_TORCH_EXPORT = (
    "a torch.export archive (.pt2), which is not supported. If you trust it, use "
    "wb.open(torch.export.load(path).state_dict)"
)
_FROZEN_GRAPH = (
    "a TensorFlow graph (GraphDef), which is not supported. Open the checkpoint that it was frozen from, or with "
    "TensorFlow: graph = tf.compat.v1.GraphDef.FromString(Path(path).read_bytes()); "
    "wb.open({n.name: tf.make_ndarray(n.attr['value'].tensor) for n in graph.node if n.op == 'Const'})"
)
_UNPACK = "Unpack it first; if joblib wrote it and you trust it, load it with joblib.load and pickle.dump the result"
# Archives and folders of other kinds, by a name inside.
_FOREIGN_MEMBERS = {
    r"([^/]+/)?(archive_format|serialized_exported_program\.json)": _TORCH_EXPORT,
    r"(.*/)?(com\.apple\.CoreML/.*|coremldata\.bin)": _CORE_ML,
}
# How other kinds of file begin, as patterns; the first that matches is the answer.
_FOREIGN = {
    rb"\x1f\x8b": f"compressed with gzip. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    rb"\xfd7zXZ\x00": f"compressed with xz. {_UNPACK}",
    rb"\x5d\0\0..\xff{8}": f"compressed with LZMA. {_UNPACK}",
    rb"7z\xbc\xaf": "a 7-Zip archive. Unpack it first",
    rb"Rar!": "a RAR archive. Unpack it first",
    rb"BZh[1-9]1AY&SY": f"compressed with bzip2. {_UNPACK}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4. {_UNPACK}",
    rb"....(ET|FT)\d\d": "an ExecuTorch program or its data (.pte, .ptd), which is not supported. Open the checkpoint "
    "that it was exported from",
    # A specification version, then a description whose first field is an input, an output or a function.
    rb"\x08[\x01-\x14]\x12[\x80-\xff]{0,3}[\x01-\x7f](\x0a|\x52|\xa2\x01)": _CORE_ML,
    rb"....\x02\0\0\0\0{56}\xef\xbe\xad\xde": _CORE_ML,  # the weight.bin of a package
    # A node: its name, and then the name of its operation.
    rb"\x0a[\x80-\xff]{0,4}[\x01-\x7f]\x0a[\x80-\xff]?[\x01-\x7f][\w./-]+\x12[\x02-\x40][A-Z]\w": _FROZEN_GRAPH,
    rb"ZF0x[0-9a-f]": JOBLIB,
    rb"lmgg": "a GGML file, the format before GGUF. Convert it with llama.cpp",
    rb"fmgg": "a GGMF file, a format before GGUF. Convert it with llama.cpp",
    rb"tjgg": "a GGJT file, a format before GGUF. Convert it with llama.cpp",
}
_ERROR_WORDS = re.compile(r"error|denied|not found|unauthori[sz]ed|forbidden|invalid|restricted|expired|log ?in", re.I)


def _text(file: File) -> str | None:
    text = file.head.decode("utf-8-sig", "replace").strip()
    return text if text and re.sub(r"\s", "", text[:-3] or text).replace("\ufffd", "\0").isprintable() else None


def placeholder(file: File, wanted: str = "the weights") -> str | None:
    """The cause, where the file is a pointer or a web page that came in place of the real one."""
    where, text = file.source.name, _text(file) or ""
    if text.startswith("version https://git-lfs"):
        size = re.search(r"^size (\d{1,18})\b", text, re.M)
        real = f" The real file has {int(size[1]):,} bytes ({byte_size(int(size[1]))})." if size else ""
        return f"{where} is a Git LFS pointer, not {wanted}.{real} Run `git lfs install`, then `git lfs pull`."
    if text.startswith(("/annex/objects/", ".git/annex/")):
        return f"{where} is a git-annex pointer, not {wanted}. Run `git annex get` on it."
    if re.match(r"<(!doctype html|html|head|body|!--)", text, re.I):
        title = re.search(r"<title[^>]*>([^<]*)", text, re.I)
        called = f' titled "{printable(title[1].strip(), 120)}"' if title else ""
        return (
            f"{where} is a web page (HTML){called}, saved under a model's name. The link led to a page, not to the "
            "file: on the Hub use /resolve/ in place of /blob/, and log in for a gated model. Download it again."
        )
    return None


def foreign_kind(members: Collection[str]) -> str | None:
    """What an archive or folder with these names is, and the way out, where it is a kind that we do not read."""
    kinds = (kind for name, kind in _FOREIGN_MEMBERS.items() if any(map(re.compile(name).fullmatch, members)))
    return next(kinds, None)


def why_no_checkpoint(where: str, members: Collection[str], damage: str) -> str:
    """A message for an archive in which nothing opens."""
    if kind := foreign_kind(members):
        return f"{where} is {kind}."
    if damage:
        return f"{where} is an archive in which no checkpoint can be found. {damage} Download or copy it again."
    return (
        f"{where} is an archive with no checkpoint that opens in place. It holds {some(members, 8) or 'no files'}. "
        "If they are a model, unpack it and open the folder."
    )


def _is_compressed_pickle(head: bytes) -> bool:
    """joblib's `compress=` writes a bare zlib stream."""
    try:
        return zlib.decompressobj().decompress(head, 1) == b"\x80"
    except zlib.error:
        return False


def explain(file: File) -> str:
    """A message for a file that no format recognises."""
    where, size, head = file.source.name, file.source.size, file.head
    if not size:
        return f"{where} is empty (0 bytes). The download or the save failed: repeat it."
    if why := placeholder(file):
        return why
    if zips.is_zip(file):
        archive = zips.archive(file)
        return why_no_checkpoint(where, archive.members, archive.damage)
    if _is_compressed_pickle(head):
        return f"{where} is {JOBLIB}."
    if kind := next((kind for magic, kind in _FOREIGN.items() if re.match(magic, head, re.S)), None):
        return f"{where} is {kind}."
    if text := _text(file):
        quoted = printable(" ".join(text.split())[:160])
        if _ERROR_WORDS.search(text[:400]) and size < 1 << 16:
            return (
                f'{where} holds error text from a server, not weights: "{quoted}". '
                "Check the address and your access, then download it again."
            )
        return f'{where} is a text file, not a checkpoint. It begins "{quoted}". Open the weights or their folder.'
    if not any(head):
        return (
            f"{where} begins with {len(head):,} zero bytes, as an unfinished download does. Download it again; "
            "if it holds raw values, give dtype= and shape=."
        )
    if size >= 10 and 2 <= (length := int.from_bytes(head[:8], "little")) <= size - 8:
        return (
            f"{where} looks like a safetensors file with a header of {length:,} bytes, but the header is not JSON: "
            f"it begins {head[8:24]!r}. Download or export it again; if it holds raw values, give dtype= and shape=."
        )
    return (
        f"{where} ({size:,} bytes, beginning {head[:8].hex(' ')}) is in no known checkpoint format. "
        "If it holds raw values, give dtype= and shape=. Otherwise load it with the program that wrote it, and pass "
        "wb.open() a dict of its arrays; if that program refuses it too, it is damaged."
    )
