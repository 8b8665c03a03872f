"""What a runtime folder holds besides the compiled models: tables, configs and the tokenizer."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench import quantised
from workbench.axera import settings
from workbench.axera.layout import (
    EARLIER_BUILD,
    EMBEDDINGS_BIN,
    EMBEDDINGS_NPY,
    POST_SUFFIX,
    SIDE_FILES,
    compiled_times,
)
from workbench.axera.tokenizer_check import DIGEST_KEY, HOST_FILES, sound_tokenizer, vocabulary_digest
from workbench.core.arrays import LazyArray, readable
from workbench.core.casting.arrays import cast_array
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, FormatError
from workbench.core.folders import read_side_file
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.core.sources import ByteSource
from workbench.core.text import shape_text
from workbench.embeddings.table import find_token_table
from workbench.formats import registry
from workbench.formats.writing import to_json
from workbench.models.families import family_of
from workbench.models.layer_settings import FULL, LINEAR, SLIDING, periodic
from workbench.saving.plan import SavePlan
from workbench.saving.public_config import public_config
from workbench.saving.target import Target
from workbench.saving.writing import write

CONFIG, SAMPLING, VENDOR_TOKENIZER = "config.json", "post_config.json", "tokenizer.txt"
SOURCE_COPY = "huggingface"
ROWS_DIGEST_KEY, _DIGESTED_ROWS = "tokens_embed_first_rows_sha256", 2048
# The tensor behind each of Gemma 4's side files, and the dtype that both of AXERA's runtimes read it in.
_SIDE_TENSORS = {
    "table": ("embed_tokens_per_layer.weight", "float16"),
    "projection": ("per_layer_model_projection.weight", "float32"),
    "norm": ("per_layer_projection_norm.weight", "float32"),
}
_GREEDY = {
    f"enable_{step}": False for step in ("temperature", "repetition_penalty", "top_p_sampling", "top_k_sampling")
}
_GREEDY_VALUES = {"temperature": 1.0, "repetition_penalty": 1.0, "penalty_window": 20, "top_p": 1.0, "top_k": 1}


def require_model(checkpoint: Checkpoint) -> None:
    where, model = checkpoint.title, settings.flat_config(checkpoint.config)
    if checkpoint.format in ("gguf", "sbs"):
        raise ArgumentError(f"{where} is {checkpoint.format}, but Pulsar2 takes Hugging Face models. Use the original.")
    if not re.fullmatch(r"\w[\w.-]*", str(model.get("model_type") or "")):
        raise ArgumentError(
            f"{where} has no config with a model_type, which Pulsar2 needs. Open the model's folder, or pass config=."
        )
    if errors := checkpoint.errors:
        raise FormatError(f"{where} is damaged, so it is not prepared. {errors[0].subject}: {errors[0].message}")


def model_name(checkpoint: Checkpoint) -> str:
    """The repository's or folder's name, and none of the path that leads to it."""
    source = checkpoint.name
    if cached := re.search(r"models--[^/\\]*--([^/\\]+)[/\\]snapshots", source):
        return cached[1]
    parts = [
        part for part in re.split(r"[/\\]", source) if part and not part.endswith((".safetensors", ".bin", ".json"))
    ]
    name = parts[-1].partition("@")[0].strip(".") if parts else ""
    return name or str(settings.flat_config(checkpoint.config)["model_type"])


class Contents:
    """Every file to write, worked out and checked beforehand. Tables are stored unscaled: the runtime scales them."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, chunk: int, tokenizer_type: str | None, model_type: str | None = None
    ) -> None:
        self._checkpoint, self._model = checkpoint, settings.flat_config(checkpoint.config)
        self._where = checkpoint.title
        count = settings.layer_count(self._model)
        if count is None:
            raise FormatError(f"The config of {self._where} lacks num_hidden_layers. Pass the model's own as config=.")
        table = find_token_table(checkpoint)
        stated = settings.positive(self._model, "vocab_size"), settings.positive(self._model, "hidden_size")
        self.tables = {EMBEDDINGS_BIN: self._table(table, stated, "bfloat16")}
        vocabulary, hidden = self.tables[EMBEDDINGS_BIN].shape

        prefix, family = model_type or self._model["model_type"], family_of(self._model)
        usual_type = "SmolLM2" if "smollm2" in name.lower() else family.axera.tokenizer_type
        self.config: dict[str, Any] = {
            "model_name": name,
            "model_type": self._model["model_type"],
            "tokenizer_type": tokenizer_type or usual_type,
            "url_tokenizer_model": VENDOR_TOKENIZER,
            "post_config_path": SAMPLING,
            "template_filename_axmodel": f"{prefix}_p{chunk}_l%d_together.axmodel",
            "axmodel_num": count,
            "filename_post_axmodel": f"{prefix}{POST_SUFFIX}",
            "filename_tokens_embed": EMBEDDINGS_BIN,
            "tokens_embed_num": vocabulary,
            "tokens_embed_size": hidden,
            ROWS_DIGEST_KEY: _first_rows_digest(self.tables[EMBEDDINGS_BIN]),
            "use_mmap_load_embed": True,  # a board has about 2 GB of memory
        }
        for key in ("pad_token_id", "eos_token_id", "rms_norm_eps", "num_kv_shared_layers"):
            if self._model.get(key) is not None:
                self.config[key] = self._model[key]
        self._add_attention(count)
        if family.decoder and family.decoder.has_per_layer_inputs:
            self._add_side_files(table.removesuffix("embed_tokens.weight"), count, vocabulary, hidden)

        folder = checkpoint.folder
        self.copies = {file: source for file in HOST_FILES if folder and (source := folder.find(file))}
        if folder and "tokenizer.json" in self.copies and (tokenizer := sound_tokenizer(folder)):
            self.config[DIGEST_KEY] = vocabulary_digest(tokenizer)

    def _table(self, name: str, shape: tuple[int | None, ...], dtype: str) -> LazyArray:
        checkpoint, packing = self._checkpoint, quantised.detect(self._checkpoint)
        listing = (
            quantised.dequantize(checkpoint).listing if packing and name in packing.modules else checkpoint.listing
        )
        array = readable(name, listing[name]) if name in listing else None
        fits = array is not None and len(array.shape) == len(shape) and array.size and array.dtype.is_floating
        if array is None or not fits or any(b not in (None, a) for a, b in zip(array.shape, shape, strict=True)):
            found = "lacks it" if array is None else f"has {array.dtype} {shape_text(array.shape)}"
            wanted = ", ".join(str(size or "any") for size in shape)
            raise FormatError(
                f"By its config the model needs {name!r} as floats of shape ({wanted}), but {self._where} {found}. "
                "wb.diagnose can say why."
            )
        return cast_array(array, dtype, name=name)

    def _add_attention(self, count: int) -> None:
        """The runtime builds its masks from these, and knows none of transformers' defaults."""
        kinds = list(self._model.get("layer_types") or ())
        if set(kinds) <= {FULL, SLIDING, LINEAR}:
            kinds = settings.layer_types(self._model, count)
        if set(kinds) - {FULL}:
            self.config["layer_types"] = kinds
        if LINEAR in kinds and FULL in kinds:  # AXERA's own Qwen3.5 folders state the interval
            interval = kinds.index(FULL) + 1
            if periodic(interval, count) == [kind == LINEAR for kind in kinds]:
                self.config["full_attention_interval"] = interval
        if SLIDING in kinds:
            self.config["sliding_window"] = settings.sliding_window(self._model)

    def _add_side_files(self, prefix: str, count: int, vocabulary: int, hidden: int) -> None:
        listing, norm = self._checkpoint.listing, prefix + _SIDE_TENSORS["norm"][0]
        size = settings.positive(self._model, "hidden_size_per_layer_input")
        if not (size := size or (listing[norm].size if norm in listing else 0)):
            return
        self.config["hidden_size_per_layer_input"] = size
        shapes = {"table": (vocabulary, count * size), "projection": (count * size, hidden), "norm": (size,)}
        for role, (key, file) in SIDE_FILES.items():
            tensor, dtype = _SIDE_TENSORS[role]
            self.config[key], self.tables[file] = file, self._table(prefix + tensor, shapes[role], dtype)

    @property
    def names(self) -> list[str]:
        return [*self.tables, *self.copies, SAMPLING, CONFIG]

    @property
    def stale(self) -> list[str]:
        """Files of an earlier model that would be read in place of the new ones."""
        return [EMBEDDINGS_NPY, *(HOST_FILES if "tokenizer.json" in self.copies else ())]

    def texts(self) -> dict[str, bytes]:
        """The files that are not tables. As in any save, copies lose their credentials and local paths."""
        texts = {}
        for name, source in self.copies.items():
            texts[name], _ = public_config(name, read_side_file(source))
        return texts | {SAMPLING: _json(_GREEDY | _GREEDY_VALUES), CONFIG: _json(self.config)}

    def write(self, folder: Path, sources: Iterable[ByteSource], overwrite: bool, executor: ExecutorLike) -> list[str]:
        """Write every file, and give the names under which earlier ones were kept. The caller holds the folder."""
        texts = self.texts()
        kept = _backups(folder, texts, self.stale)
        texts = kept | _earlier_build(folder) | texts
        write_files(folder, self.tables, texts, [*sources, *self.copies.values()], overwrite, self.stale, executor)
        return list(kept)


def folder_target(folder: Path) -> Target:
    return Target(folder, registry.built_in("headerless"), is_folder=True)


def _first_rows_digest(table: LazyArray) -> str:
    """Tells a fine-tune's token table from its base's. The first rows hold common tokens, which training moves."""
    rows, width = table.shape
    return hashlib.sha256(table.read((slice(0, min(rows, _DIGESTED_ROWS)), slice(0, width))).tobytes()).hexdigest()


def _backups(folder: Path, texts: Mapping[str, bytes], stale: Sequence[str]) -> dict[str, bytes]:
    """A copy, under an unused name, of each file that people edit and that is about to change or go."""
    backups = {}
    for name in (CONFIG, SAMPLING, *HOST_FILES):
        path = folder / name
        if (name in texts or name in stale) and path.is_file() and (data := path.read_bytes()) != texts.get(name):
            names = (f"{name}.{number}.bak" for number in itertools.count(1))
            backups[next(unused for unused in names if not os.path.lexists(folder / unused))] = data
    return backups


def _earlier_build(folder: Path) -> dict[str, bytes]:
    """A record of the compiled models that go with the files being replaced, so that they are not run with the new."""
    is_replaced = any((folder / name).exists() for name in (CONFIG, EMBEDDINGS_BIN, EMBEDDINGS_NPY))
    times = compiled_times(folder)
    return {EARLIER_BUILD: _json(times)} if is_replaced and times else {}


def write_files(
    folder: Path,
    tables: Mapping[str, LazyArray],
    texts: Mapping[str, bytes],
    sources: Iterable[ByteSource],
    overwrite: bool = False,
    stale: Sequence[str] = (),
    executor: ExecutorLike = None,
) -> None:
    """All of them appear together, or none."""
    target = folder_target(folder)

    def make_plan() -> SavePlan:
        plan = SavePlan(target, list(sources), progress_label="Writing embeddings", stale=list(stale))
        for name, array in tables.items():
            format = registry.built_in("npy" if name.endswith(".npy") else "headerless")
            plan.add_weights(name, Checkpoint(Listing.of({name: array}), format.name), format=format)
        for name, text in texts.items():
            plan.add_bytes(name, text)
        return plan

    write(target, make_plan, lambda plan: None, overwrite, executor)


def _json(values: Mapping[str, Any]) -> bytes:
    return f"{to_json(values, 2)}\n".encode()
