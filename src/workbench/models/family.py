"""What can be said about a family of models. The entries are in `families.py`.

Every default is what Llama does, or "not known". So an entry lists only what is particular to its family.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Order(StrEnum):
    """How the parts of a fused tensor lie along its output axis."""

    # All of q, then all of k, then all of v. Or all of gate, then all of up.
    CONCATENATED = "concatenated"
    # For each key/value head in turn: its query heads, its k, its v. Without grouped queries, that is q, k and v head
    # by head. Gate and up alternate row by row.
    INTERLEAVED = "interleaved"


@dataclass(frozen=True)
class Experts:
    """How published checkpoints store a mixture of experts."""

    path: str = "mlp.experts"  # within a block; each expert's number follows, unless they are stacked
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    stacked_transposed: bool = False  # one tensor for all experts, as (experts, in, out)


@dataclass(frozen=True)
class Conversion:
    """What llama.cpp can compute for a family, so that a whole model can be converted to GGUF and back.

    Modules go by GGUF's names.
    """

    class_name: str  # in transformers
    block: tuple[str, ...]  # the modules of every block
    biased: tuple[str, ...] = ()  # those that always have a bias
    biased_if: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # those that have one, by config key
    activation_key: str = "hidden_act"
    activations: tuple[str, ...] = ("silu", "swish")  # transformers' names for the one that llama.cpp applies
    assumed: Mapping[str, Any] = field(default_factory=dict)  # settings that llama.cpp does not read, and its values
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")  # empty where positions are a learned table
    rotates_part_of_head: bool = False
    heads_fill_hidden_size: bool = False  # llama.cpp takes no other head size
    # transformers slides a window over the tokens, where the config has one. llama.cpp does only with a window_period.
    has_window: bool = False
    window_switch: str | None = None  # the config key that must be true as well
    always_has_window: bool = False  # llama.cpp runs the family with no file that lacks one
    # With this many layers, llama.cpp scales attention by hidden size over heads. None where the config has no say.
    layers_of_wide_scale: int | None = None
    softcaps: tuple[str, ...] = ()  # the config keys that llama.cpp reads
    always_softcaps: bool = False


@dataclass(frozen=True)
class Gguf:
    """What llama.cpp's converter does to the family."""

    architecture: str
    # The modules, by GGUF's names, that it stores unchanged or changes only as the entry says. Any other may be
    # reordered or offset with no change of shape.
    known_modules: frozenset[str] = frozenset()
    permutes_q_and_k: bool = False  # it puts the two rows of each rotary pair side by side
    is_fully_known: bool = False  # the entry covers all that it does to a dense model's values
    tells_model_type: bool = True  # False where unlike model types share the architecture


@dataclass(frozen=True)
class Decoder:
    """How a block of the language model computes, beyond Llama's RMS norms, rotary attention and gated MLP."""

    norms_q_and_k: bool = False
    norms_values: bool = False
    norms_outputs: bool = False  # a norm follows the attention and the MLP, as well as preceding them
    scales_embeddings: bool = False  # by the square root of the hidden size
    scales_attention: bool = True  # by the inverse square root of the head size, or of `attention_scale_key`'s value
    attention_scale_key: str | None = None
    activation_key: str = "hidden_act"
    local_rope_key: str | None = None  # the rotary base of sliding-window layers, where they have their own
    global_rope: Mapping[str, Any] = field(default_factory=dict)  # for the others, without rope_parameters
    ends_with_full_attention: bool = False  # whatever the config says of the last layer
    has_per_layer_inputs: bool = False  # a second token table feeds every block
    gates_attention: bool = False  # each head's query is followed by a gate for what the head gives
    rotates_part_of_head: bool = False  # the share that partial_rotary_factor states
    offsets_outer_norms: bool = False  # every norm but the one inside linear attention multiplies by 1 + w


@dataclass(frozen=True)
class Axera:
    """What AXERA's compiler and runtime need to be told."""

    tokenizer_type: str = ""
    builder: str = "llm_build2"  # Pulsar2's subcommand


@dataclass(frozen=True, eq=False)
class Family:
    """Models that store their weights alike."""

    model_types: tuple[str, ...]  # as in a Hugging Face config; the language model's own comes first
    modules: tuple[str, ...] = ()  # Hugging Face's names, with 0 for a block's number; empty where not listed
    fused: Mapping[str, Order] = field(default_factory=dict)  # by the last segment of a module's name
    transposed: tuple[str, ...] = ()  # likewise: the Conv1D modules, whose weights are (in, out)
    norms_add_one: bool = False  # every norm multiplies by 1 + w, and GGUF stores that sum
    experts: Experts | None = None
    # Patterns that hold where the config states none. In each run of so many layers, one is unlike the rest: the last,
    # or in ModernBERT the first.
    window_period: int = 0  # it has full attention, and they a sliding window
    linear_period: int = 0  # it has full attention, and they linear attention
    no_rope_period: int = 0  # it has no positions
    takes_layer_types: bool = False  # a list of sliding and full layers is all that transformers needs to change that
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes where a config is silent
    renumbers_sentencepiece: bool = False  # the table's rows are not in the order of the SentencePiece model
    same_paths_in_mlx: bool = False  # MLX nests the parts of the multimodal model as transformers does
    gguf: Gguf | None = None
    conversion: Conversion | None = None  # given where whole models are converted to GGUF and back
    decoder: Decoder | None = None  # given where the CPU reference can run the family
    axera: Axera = Axera()

    @property
    def name(self) -> str:
        return self.model_types[0].removesuffix("_text") if self.model_types else ""

    @property
    def stacks_experts_transposed(self) -> bool:
        """Whether Hugging Face stacks its experts as (experts, in, out), which a square shape would hide."""
        return self.experts is not None and self.experts.stacked_transposed

    def is_transposed(self, name: str) -> bool:
        """Whether Hugging Face stores this weight, or this module's, as (in, out)."""
        return _last_module(name) in self.transposed

    def order_of(self, name: str) -> Order | None:
        """The order of the parts in a fused module or its weight; None where that is not known."""
        return self.fused.get(_last_module(name))


def _last_module(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]
