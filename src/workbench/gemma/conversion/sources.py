"""What a checkpoint is: how it names its tensors, and which model it holds."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.errors import ArgumentError, WorkbenchError
from workbench.core.folders import Folder
from workbench.core.text import plural, some
from workbench.formats.sbs.config import ModelConfig
from workbench.formats.sbs.hf_config import Translation, from_hf
from workbench.formats.sbs.models import as_trained, models_with
from workbench.formats.sbs.reader import Details
from workbench.gemma.conversion.derivations import Naming
from workbench.gemma.conversion.flax import Flax
from workbench.gemma.conversion.huggingface import HuggingFace
from workbench.gemma.conversion.native import Native
from workbench.models import gemma, lora_names
from workbench.models.config import stated_tie


def require_plain_weights(checkpoint: Checkpoint) -> None:
    """Adapters and packed weights need a step of their own first."""
    from workbench.quantised import detect

    if adapters := [name for name in checkpoint.listing.names.tolist() if lora_names.EITHER_HALF.search(name)]:
        raise ArgumentError(
            f"{checkpoint.title} holds a LoRA adapter ({some(adapters, 2)}), and gemma.cpp loads whole weights "
            "only. Merge it into its base model first: wb.gemma.plan(wb.lora.open(adapter).merge(base))."
        )
    if packing := detect(checkpoint):
        raise ArgumentError(
            f"{checkpoint.title} holds packed weights ({packing.scheme}), which gemma.cpp cannot read. "
            "Dequantise them first: wb.gemma.plan(store.dequantize())."
        )


def read_only_model(checkpoint: Checkpoint) -> str:
    """The name of the model in a `.sbs` file, if the tensor index does not describe it; else ""."""
    config = checkpoint.extra.config if isinstance(checkpoint.extra, Details) else None
    return (config.name or "a model") if config and config.is_read_only else ""


def require_convertible(checkpoint: Checkpoint) -> None:
    if name := read_only_model(checkpoint):
        raise ArgumentError(
            f"{checkpoint.title} holds {name:.100}, with tensors or settings that gemma.cpp gained after 2025. "
            "wb.open reads it, but wb.gemma knows only the models in wb.gemma.models(). Convert it with gemma.cpp's "
            "own scripts."
        )


def translation_of(checkpoint: Checkpoint) -> Translation | None:
    """The checkpoint's own `config.json`, where it has one that can be understood."""
    with suppress(WorkbenchError):
        return from_hf(checkpoint.config)
    return None


def find_naming(checkpoint: Checkpoint) -> Naming:
    """The naming that most tensors follow; Hugging Face's where none does."""
    listing, stated = checkpoint.listing, translation_of(checkpoint)
    tied = stated_tie(checkpoint.config) is not False
    namings = (
        HuggingFace(listing, stated.query_scalar if stated else None, tied),
        Flax(listing),
        Native(listing, checkpoint.extra.dialect if isinstance(checkpoint.extra, Details) else None),
    )
    return max(namings, key=lambda naming: naming.recognised())


def find_config(checkpoint: Checkpoint) -> tuple[ModelConfig, str, list[Finding]]:
    """The model's config, where it comes from, and which of its settings gemma.cpp cannot follow."""
    require_convertible(checkpoint)
    if isinstance(checkpoint.extra, Details) and checkpoint.extra.config:
        return checkpoint.extra.config, "from the .sbs file", []
    if "model_type" in checkpoint.config:
        config, _, findings = from_hf(checkpoint.config)
        if config.wrapping == "it" and checkpoint.folder and _is_base_model(checkpoint.folder):
            config = replace(config, wrapping="pt")
        return config, "from config.json", findings
    return infer_config(checkpoint), "inferred from the shapes", []


def _is_base_model(folder: Folder) -> bool:
    """Whether there is a tokenizer, and it has no chat template."""
    settings: Mapping[str, Any] | None = folder.read_json("tokenizer_config.json")
    if settings is None or settings.get("chat_template"):
        return False
    return not any(folder.find(name) for name in ("chat_template.jinja", "chat_template.json"))


def infer_config(checkpoint: Checkpoint) -> ModelConfig:
    """The one known model with this width, depth and image size."""
    naming = find_naming(checkpoint)
    require_gemma(checkpoint, naming)
    rows, width, layers, patches = naming.sizes()
    matches = models_with(width, layers, patches)
    if len(matches) != 1:
        seen = f"width {width:,}, {plural(layers, 'layer')} and {plural(patches, 'image patch', 'image patches')}"
        raise ArgumentError(
            f"The config of {checkpoint.title} is ambiguous. There is no config.json, no known model has its "
            f"{seen}, and shapes do not record attention windows or soft caps. Pass config=: a config.json, a "
            '.sbs file, or a model with other sizes, such as wb.gemma.config("Gemma2_2B").replace(num_layers=2).'
        )
    return as_trained(replace(matches[0], vocab_size=gemma.PADDED_VOCABULARIES.get(rows, rows + -rows % 4)))


def require_gemma(checkpoint: Checkpoint, naming: Naming) -> None:
    if not naming.recognised() and checkpoint.format == "gguf":
        raise ArgumentError(
            f"{checkpoint.title} is a GGUF file. Renaming its tensors is not enough, since llama.cpp adds 1 to "
            "Gemma's norms. Convert the Hugging Face or Flax checkpoint that it was made from."
        )
    if not naming.recognised():
        raise ArgumentError(
            f"{checkpoint.title} has no tensor that is named like a Gemma's; it has "
            f"{some(checkpoint.listing.names, 3) or 'none at all'}. Expected Hugging Face names (model.layers.0."
            "self_attn.q_proj.weight), Flax names (layer_0/attn/q_einsum/w) or gemma.cpp's. See store.rename()."
        )
