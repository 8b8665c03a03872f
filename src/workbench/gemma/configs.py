"""`wb.gemma.config` and `wb.gemma.models`."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Annotated, Any, Literal, Self, get_type_hints

import msgspec
import numpy as np
import pandas as pd

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.folders import Folder
from workbench.core.listing import Listing
from workbench.core.text import plural, printable, short_count
from workbench.formats.opening import config_of
from workbench.formats.sbs.config import TEXT_ONLY_IDS, WRAPPINGS, Dialect, Layer, ModelConfig
from workbench.formats.sbs.hf_config import from_hf
from workbench.formats.sbs.index import scopes
from workbench.formats.sbs.models import MODELS, find_model, named_model, repeat
from workbench.gemma.conversion.sources import find_config
from workbench.storage.locating import one_place
from workbench.store.store import open as open_store
from workbench.views import html

_LAYER_FIELDS = [field.name for field in dataclasses.fields(Layer) if field.name != "later"]
_MODEL_FIELDS = [field.name for field in dataclasses.fields(ModelConfig) if field.name != "later"]
_TYPES = get_type_hints(Layer) | get_type_hints(ModelConfig) | {"num_layers": int, "query_scale": Literal[0, 1]}
_TYPES["windows"] = tuple[Annotated[int, msgspec.Meta(gt=0)], ...]


def loader_of(config: ModelConfig, dialect: Dialect) -> str:
    """The builds of gemma.cpp that load a file of this model."""
    if dialect != "current":
        return "gemma.cpp v0.1.4"
    return "a gemma.cpp that has Gemma 4" if config.model_id in TEXT_ONLY_IDS.values() else "gemma.cpp since July 2025"


@dataclasses.dataclass(frozen=True, repr=False)
class Config(ModelConfig):
    """A model as gemma.cpp describes it: sizes and flags, `layers`, `windows`, and the vision tower `vit`."""

    # The config.json that it was made from. That says more than gemma.cpp can, such as any query scale.
    stated: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, plain: ModelConfig, stated: Mapping[str, Any] | None = None) -> Self:
        return cls(**{name: getattr(plain, name) for name in _MODEL_FIELDS}, stated=stated or {})

    def replace(self, *, num_layers: int | None = None, **changes: Any) -> Self:
        """A config with other settings. A layer's setting changes in every layer; `windows` repeats as a pattern.

        >>> small = wb.gemma.config("Gemma2_2B").replace(num_layers=3, model_dim=64, heads=4, windows=(16, 8192))
        >>> small.windows, small.layers[2].heads
        ((16, 8192, 16), 4)
        """
        if unknown := changes.keys() - {*_LAYER_FIELDS, *_MODEL_FIELDS}:
            known = ", ".join(dict.fromkeys(["num_layers", *_MODEL_FIELDS, *_LAYER_FIELDS]))
            raise ArgumentError(f"A config has no setting {min(unknown)!r}. It has {known}.")
        changes = {name: _checked(name, value) for name, value in changes.items()}
        if changes.get("wrapping", self.wrapping) not in WRAPPINGS:
            raise ArgumentError(f"wrapping is one of {', '.join(WRAPPINGS)}, not {changes['wrapping']!r:.60}.")

        def changed(layer: Layer) -> Layer:
            new = {name: value for name, value in changes.items() if name in _LAYER_FIELDS}
            width = new.get("griffin_dim", new.get("model_dim", layer.griffin_dim))
            new["griffin_dim"] = layer.griffin_dim and width
            return dataclasses.replace(layer, **new)

        layers = tuple(map(changed, changes.get("layers", self.layers)))
        length = changes.get("max_seq_len", self.max_seq_len)
        windows = changes.get("windows", [length if size == self.max_seq_len else size for size in self.windows])
        count = len(layers) if num_layers is None else _checked("num_layers", num_layers)
        if count < 1 or not layers or not windows:
            raise ArgumentError("A config needs at least one layer and one window.")
        own = {name: value for name, value in changes.items() if name in _MODEL_FIELDS}
        own.update(layers=repeat(layers, count), windows=repeat(windows, count))
        if changes.keys() & {"query_scale", "qkv_dim", "heads", "model_dim"}:  # it is another model now
            own["stated"] = {}
        return dataclasses.replace(self, **own)

    @property
    def params(self) -> int:
        """How many values a file of this model holds."""
        return sum(prod(entry.shape) for scope in scopes(self) for entry in scope.needed)

    @property
    def table(self) -> pd.DataFrame:
        """One row a layer of the language model: its `kind`, its `window` and its settings."""
        table = pd.DataFrame(map(vars, self.layers)).rename_axis("layer")
        kinds = list(map(self._kind_of, self.layers, self.windows))
        return table.assign(kind=kinds, window=self.windows)[["kind", "window", *_LAYER_FIELDS]]

    def _kind_of(self, layer: Layer, window: int) -> str:
        if layer.griffin_dim:
            return "recurrent"
        return "global" if window == self.max_seq_len and not self.use_local_attention else "local"

    def __repr__(self) -> str:
        sizes = f"{plural(len(self.layers), 'layer')}, model_dim {self.model_dim}, vocab_size {self.vocab_size}"
        if self.vit.layers:
            sizes += ", with a vision tower"
        return f"<Gemma config {printable(self.name)}: {sizes}>"

    def _repr_html_(self) -> str:
        layer, vit, kinds = self.layers[0], self.vit, Counter(zip(self.table["kind"], self.windows, strict=True))
        figures = {"parameters": short_count(self.params), "layers": len(self.layers), "model_dim": self.model_dim}
        figures |= {name: getattr(layer, name) for name in ("ff_hidden_dim", "heads", "kv_heads", "qkv_dim")}
        blocks = (
            f"{count} {kind}" if kind == "recurrent" else f"{count} {kind} over {size:,} tokens"
            for (kind, size), count in kinds.items()
        )
        flags = [name for name in _LAYER_FIELDS if getattr(layer, name) is True]
        if self.use_global_timescale:
            flags.append("use_global_timescale")
        tower = f"{len(vit.layers)} layers of width {vit.model_dim}, {vit.seq_len:,} patches at {vit.image_size} px"
        settings = {
            "layers": ", ".join(blocks),
            "vocabulary": f"{self.vocab_size:,} tokens; a reply ends at {self.eos_id} or {self.secondary_eos_id}",
            "soft caps": f"attention {self.att_cap or 'none'}, logits {self.final_cap or 'none'}",
            "query scale": f"1 / √{self.query_scalar}",
            "flags": ", ".join(flags) or "none",
            "vision tower": tower if vit.layers else "none",
            "prompt wrapping": self.wrapping,
        }
        rows = pd.DataFrame({"setting": list(settings), "value": list(settings.values())})
        subtitle = f"model id {self.model_id}, for {loader_of(self, self.dialect)}"
        return html.page(self.name, subtitle, html.facts(figures), html.table(rows))


def config(model: Any) -> Config:
    """The config of a model.

    `model` is a name ("Gemma2_2B", "gemma2-2b-pt"), a Hugging Face `config.json` or its dict, or anything that
    `wb.open` takes. A checkpoint gives its own config, or else that of the known model with its shapes.

    >>> wb.gemma.config("gemma3-1b")
    <Gemma config Gemma3_1B: 26 layers, model_dim 1152, vocab_size 262144>
    """
    if isinstance(model, ModelConfig):
        return model if isinstance(model, Config) else Config.of(model)
    if isinstance(model, str) and not os.path.exists(model) and (find_model(model) or not set("/\\.") & set(model)):
        return Config.of(named_model(model))
    alone = _config_alone(model)
    if alone and not alone.folder:
        return Config.of(from_hf(alone.config).config, alone.config)
    checkpoint = alone or open_store(model).checkpoint
    is_stated = checkpoint.format != "sbs" and "model_type" in checkpoint.config
    return Config.of(find_config(checkpoint)[0], checkpoint.config if is_stated else None)


def _config_alone(model: Any) -> Checkpoint | None:
    """A Hugging Face config, which needs no weights beside it, as a checkpoint with no tensors."""
    place = one_place(model)
    if (settings := config_of(place or model)) is None:
        return None
    alone = Checkpoint(Listing.of({}), "", config=settings)
    if not isinstance(place, Folder):
        return alone
    return dataclasses.replace(alone, name=place.name, folder=place) if "model_type" in settings else None


def _checked(name: str, value: Any) -> Any:
    """A setting's value, in the type that a config holds."""
    if name in ("layers", "vit"):
        return value
    plain = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    try:
        return msgspec.convert([plain] if name == "windows" and isinstance(plain, int) else plain, _TYPES[name])
    except msgspec.ValidationError as error:
        raise ArgumentError(f"{name}={value!r:.60} does not fit a config: {error}.") from None


def models() -> pd.DataFrame:
    """Every model that has a config by name, and the dialect of `.sbs` that it is written in.

    >>> wb.gemma.models().loc["Gemma3_1B", ["layers", "dialect"]].tolist()
    [np.int64(26), 'current']
    """
    rows = [
        {"name": model.name, "id": model.model_id, "params": Config.of(model).params, "layers": len(model.layers)}
        | {
            name: getattr(model.layers[0], name)
            for name in ("model_dim", "ff_hidden_dim", "heads", "kv_heads", "qkv_dim")
        }
        | {"vocab_size": model.vocab_size, "vision": bool(model.vit.layers), "dialect": model.dialect}
        for model in MODELS.values()
    ]
    return pd.DataFrame(rows).set_index("name")
