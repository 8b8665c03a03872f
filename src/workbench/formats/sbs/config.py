"""A model as gemma.cpp describes it, and the `config` blob that holds one."""

from dataclasses import astuple, dataclass, field, replace
from typing import Literal, Self

from workbench.core import dtypes
from workbench.formats.sbs import codecs, fields
from workbench.formats.sbs.later import LATER_MODELS, LaterLayer, LaterModel

Dialect = Literal["legacy", "early", "current"]

WRAPPINGS = ("it", "pt", "vlm", "paligemma")  # how gemma.cpp wraps a prompt, in the order of its enum
# The tensors that have a scale in a legacy file, in the order in which each layer uses them up.
SCALED = ("att_ein", "qkv_ein", "gr_lin_x_w", "gr_lin_y_w", "gr_lin_out_w", "gr_gate_w", "gating_ein", "linear_w")
_FAMILY_IDS = {
    "gemma": (1, 2, 6),
    "gemma2": (3, 4, 7),
    "griffin": (5,),
    "paligemma": (8, 9),
    "paligemma2": (10, 11, 12, 13),
    "gemma3": (14, 15, 16, 17, 18, 20, 21, 22),
}
TEXT_ONLY_IDS = {14: 20, 16: 21, 17: 22}  # Gemma 3 without its vision tower; a gemma.cpp of 2025 aborts on these
_TEXT_ONLY = "_LM"  # ends their names
_HALF_ROPE = 1
_EARLY_FAMILIES = ("gemma", "griffin", "paligemma")  # dropped after release v0.1.4


@dataclass(frozen=True)
class Layer:
    """One block of the language model or of the vision tower. It is recurrent where `griffin_dim` is not 0."""

    model_dim: int
    ff_hidden_dim: int
    heads: int
    kv_heads: int
    qkv_dim: int
    griffin_dim: int = 0
    conv1d_width: int = 0
    ff_biases: bool = False
    softmax_attn_output_biases: bool = False
    optimized_gating: bool = True
    post_norm: bool = False
    half_rope: bool = False
    use_qk_norm: bool = False
    later: LaterLayer = field(default=LaterLayer(), repr=False)

    def to_bytes(self, kind: int) -> bytes:
        model_dim, ff_hidden_dim, heads, kv_heads, qkv_dim, griffin_dim, *options, half_rope, qk_norm, _ = astuple(self)
        sizes = model_dim, griffin_dim, ff_hidden_dim, heads, kv_heads, qkv_dim
        return fields.record(fields.words(*sizes, *options, kind, 0, half_rope, qk_norm))

    @classmethod
    def read(cls, outer: fields.Reader) -> Self:
        record = outer.record()
        model_dim, griffin_dim, ff_hidden_dim, heads, kv_heads, qkv_dim, conv = (record.word() for _ in range(7))
        # The layer's type is skipped: it was renumbered, and its place and griffin_dim tell it anyway.
        ff_biases, out_biases, gating, post_norm, _, _ = (record.flag() for _ in range(6))
        half_rope, qk_norm = record.word() == _HALF_ROPE, record.flag()
        sizes = model_dim, ff_hidden_dim, heads, kv_heads, qkv_dim, griffin_dim, conv
        return cls(*sizes, ff_biases, out_biases, gating, post_norm, half_rope, qk_norm, LaterLayer.read(record))


@dataclass(frozen=True)
class Vit:
    """The vision tower. The default is none."""

    model_dim: int = 0
    seq_len: int = 0
    patch_width: int = 14
    image_size: int = 224
    layers: tuple[Layer, ...] = ()
    pool_dim: int = 1

    def to_bytes(self, kind: int) -> bytes:
        return fields.record(
            fields.words(self.model_dim, self.seq_len, 4 * len(self.layers), self.patch_width, self.image_size),
            fields.vector([layer.to_bytes(kind) for layer in self.layers]),
            fields.words(self.pool_dim),
        )

    @classmethod
    def read(cls, record: fields.Reader) -> Self:
        model_dim, seq_len, _ = record.word(), record.word(), record.word()
        return cls(model_dim, seq_len, record.word(14), record.word(224), record.vector(Layer.read), record.word(1))


@dataclass(frozen=True)
class ModelConfig:
    name: str
    model_id: int
    model_dim: int
    vocab_size: int
    max_seq_len: int
    layers: tuple[Layer, ...]
    windows: tuple[int, ...]  # one a layer; a layer is global where this equals max_seq_len
    vit: Vit = Vit()
    wrapping: str = "it"
    weight: str | None = None  # the narrowest dtype in the file
    att_cap: float = 0.0
    final_cap: float = 0.0
    query_scale: int = 0  # 0 divides queries by sqrt(qkv_dim), 1 by sqrt(model_dim / heads), Gemma 4's 2 by nothing
    absolute_pe: bool = False
    use_local_attention: bool = False
    eos_id: int = 1
    secondary_eos_id: int = 1
    use_global_timescale: bool = False  # global layers have the RoPE base 1e6, not 1e4
    later: LaterModel = field(default=LaterModel(), repr=False)

    @property
    def family(self) -> str | None:
        """One of gemma, gemma2, gemma3, griffin, paligemma and paligemma2; None for an unknown id."""
        return next((family for family, ids in _FAMILY_IDS.items() if self.model_id in ids), None)

    @property
    def is_read_only(self) -> bool:
        """Whether it is a model, or has a setting, that the tensor index and `to_bytes` know nothing of."""
        has_later_layers = any(layer.later != LaterLayer() for layer in self.layers)
        return self.model_id >= min(LATER_MODELS) or self.later != LaterModel() or has_later_layers

    @property
    def dialect(self) -> Dialect:
        """The newest dialect whose loader knows this model."""
        return "early" if self.family in _EARLY_FAMILIES else "current"

    @property
    def query_scalar(self) -> int:
        """Queries are divided by the square root of this."""
        layer = self.layers[0]
        return {0: layer.qkv_dim, 1: self.model_dim // max(1, layer.heads)}.get(self.query_scale, 1)

    def without_vit(self) -> Self:
        text = replace(self, vit=Vit(), wrapping={"vlm": "it", "paligemma": "pt"}.get(self.wrapping, self.wrapping))
        if self.vit.layers and self.model_id in TEXT_ONLY_IDS:
            return replace(text, name=self.name + _TEXT_ONLY, model_id=TEXT_ONLY_IDS[self.model_id])
        return text

    def with_id_of_2025(self) -> Self:
        """The same model under an id that gemma.cpp had before those for text-only Gemma 3."""
        earlier = next((old for old, new in TEXT_ONLY_IDS.items() if new == self.model_id), None)
        return self if earlier is None else replace(self, name=self.name.removesuffix(_TEXT_ONLY), model_id=earlier)

    def to_bytes(self, dialect: Dialect | None = None) -> bytes:
        """The `config` blob of a `.sbs` file."""
        early = (dialect or self.dialect) != "current"
        weight = codecs.SPELLINGS[dtypes.get(self.weight)].number if self.weight else 0
        scales = sum(6 if layer.griffin_dim else 4 for layer in self.layers)
        layer_count, scale_count = (0, scales) if early else (len(self.layers), 0)
        return fields.record(
            fields.words(1),
            fields.text(self.name),
            fields.words(self.model_id, WRAPPINGS.index(self.wrapping), weight, layer_count),
            fields.words(self.model_dim, self.vocab_size, self.max_seq_len, scale_count),
            fields.real(self.att_cap) + fields.real(self.final_cap),
            fields.words(self.absolute_pe, self.use_local_attention, self.query_scale),
            fields.vector([layer.to_bytes(layer.griffin_dim > 0) for layer in self.layers]),
            fields.vector([fields.words(window) for window in self.windows]),
            fields.words(1),  # norm_num_groups
            self.vit.to_bytes(2 if early else 1),
            fields.words(1, self.eos_id, self.secondary_eos_id),  # pool_dim first
            b"" if early else fields.vector([fields.text(name) for name in SCALED]),
            # Loaders that predate this word warn about it, so it is left out where it says nothing.
            fields.words(1) if self.use_global_timescale and not early else b"",
        )

    @classmethod
    def from_bytes(cls, data: bytes, where: str = "The config") -> Self:
        """The config in a `config` blob of any age."""
        record = fields.Reader(data, where).record()
        _, name = record.word(), record.text()
        model_id, wrapping, weight, _, model_dim, vocab_size, max_seq_len, _ = (record.word() for _ in range(8))
        att_cap, final_cap = record.real(), record.real()
        absolute_pe, local, query_scale = record.flag(), record.flag(), record.word()
        layers, windows = record.vector(Layer.read), record.vector(fields.Reader.word)
        _, vit, _ = record.word(), Vit.read(record.record()), record.word()
        eos_id, secondary_eos_id, _ = record.word(1), record.word(1), record.vector(fields.Reader.text)
        if not layers or len(windows) != len(layers) or wrapping >= len(WRAPPINGS):
            raise record.fault(f"it has {len(layers)} layers, {len(windows)} windows and wrapping {wrapping}")
        return cls(
            *(name, model_id, model_dim, vocab_size, max_seq_len, layers, windows, vit, WRAPPINGS[wrapping]),
            weight=codecs.BY_NUMBER[weight].name if weight in codecs.BY_NUMBER else None,
            att_cap=att_cap,
            final_cap=final_cap,
            query_scale=query_scale,
            absolute_pe=absolute_pe,
            use_local_attention=local,
            eos_id=eos_id,
            secondary_eos_id=secondary_eos_id,
            use_global_timescale=record.flag(),
            later=LaterModel.read(record),
        )
