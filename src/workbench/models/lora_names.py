"""How a LoRA's two halves are named, for code that meets one among a model's tensors.

Which dialect a file is in, and how to read it, is for `lora/dialects/`.
"""

import re

DOWN = re.compile(r"(?<![^./])(lora_(embedding_)?A|lora_down|lora[._]down|lora_a)(?![^./])")  # (rank, in)
UP = re.compile(r"(?<![^./])(lora_(embedding_)?B|lora_up|lora[._]up|lora_b)(?![^./])")  # (out, rank)
# In any case, and also as Flax nests them: lora/a.
EITHER_HALF = re.compile(r"(^|[./])(lora(_embedding)?_[ab]|lora_(up|down)|lora[./][ab])($|[./])", re.I)
PEFT_HALF = re.compile(r"(?:base_model\.model\.)?(?P<module>.*)\.lora_(?:embedding_)?(?P<half>[AB])(?:\.|$)")
_MLX_HALF = re.compile(r"\.lora_[ab]$")
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.(?!weight$|bias$)[^.]+")


def is_stored_transposed(name: str) -> bool:
    """MLX stores both halves the other way round."""
    return bool(_MLX_HALF.search(name))


def as_peft_saves(name: str) -> str:
    """A live model's name for a half, less the adapter's own name.

    >>> as_peft_saves("fc.lora_A.default.weight")
    'fc.lora_A.weight'
    """
    return _ADAPTER_NAME.sub(r"\1", name)


def peft_down_for(up: str) -> str:
    return up.replace("lora_B", "lora_A")
