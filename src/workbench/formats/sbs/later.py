"""What gemma.cpp's config has gained since 2025, for Gemma 4 and models of other makers. It is read, never written."""

from typing import NamedTuple, Self

from workbench.formats.sbs import fields

# By model id, under transformers' names.
LATER_MODELS = {
    **dict.fromkeys((23, 24, 30, 31, 32), "gemma4_text"),
    25: "deepseek_v4",
    26: "t5gemma",
    **dict.fromkeys((27, 28, 29), "qwen3"),
}
_NOT_SHARED = 0xFFFFFFFF  # -1


class LaterLayer(NamedTuple):
    """The defaults are what a layer of any earlier model has."""

    norm_v: bool = False
    experts: int = 0
    experts_per_token: int = 0
    ple_dim: int = 0  # the width of the embedding that each layer gets of its own
    shares_kv: bool = False  # it attends to an earlier layer's keys and values

    @classmethod
    def read(cls, record: fields.Reader) -> Self:
        return cls(record.flag(), record.word(), record.word(), record.word(), record.word(_NOT_SHARED) != _NOT_SHARED)


class LaterModel(NamedTuple):
    """The defaults are what any earlier model has."""

    partial_rotary_factor: float = 1.0  # of the global layers
    ple_dim: int = 0
    residual_streams: int = 0
    rope_theta: float = 1e4  # of the local layers

    @classmethod
    def read(cls, record: fields.Reader) -> Self:
        return cls(record.real(1.0), record.word(), record.word(), record.real(1e4))
