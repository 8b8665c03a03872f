"""A Hugging Face language model's tensors and config, checked and turned into recipes for the NumPy layers."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.axera import settings
from workbench.axera.cpu.layers import ACTIVATIONS, Array, Recipe
from workbench.core import limits
from workbench.core.arrays import LazyArray, readable
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, FormatError
from workbench.core.text import shape_text, some
from workbench.embeddings.table import find_token_table
from workbench.models import families
from workbench.models.config import stated_tie
from workbench.models.ends import find_output_head
from workbench.models.layer_settings import FULL, LINEAR, SLIDING
from workbench.models.parts import DERIVED_BUFFER

Tensors = dict[str, LazyArray]
Shapes = dict[str, tuple[int, ...]]

_SHARED_AWAY = re.compile(r"self_attn\.[kv]_")


class Architecture:
    """`layers` and `post` pair each recipe with its tensors; `per_layer` has Gemma 4's table, projection and norm."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._listing, self._where = checkpoint.listing, checkpoint.title
        config = settings.flat_config(checkpoint.config)
        self.family = families.family_of(config)
        if self.family.decoder is None:
            model_type = config.get("model_type")
            found = f"is of type {model_type!r}" if model_type else "has no config with a model_type"
            runnable = ", ".join(family.name for family in families.FAMILIES if family.decoder)
            raise ArgumentError(f"{self._where} {found}. The reference runs {runnable}; see config=.")
        self._decoder = self.family.decoder
        if config.get("enable_moe_block") or config.get("use_bidirectional_attention") in (True, "all"):
            raise ArgumentError(f"{self._where} has experts or bidirectional attention, which the reference lacks.")
        self.config = {**self.family.defaults, **{key: value for key, value in config.items() if value is not None}}
        table = find_token_table(checkpoint)
        if not table.endswith("embed_tokens.weight"):
            raise ArgumentError(f"{self._where} has {table!r}, but the reference needs Hugging Face's tensor names.")
        self._prefix, self.embeddings = table.removesuffix("embed_tokens.weight"), self._listing[table]
        self.vocabulary, self.hidden = self.embeddings.shape
        self.count = self._stated("num_hidden_layers")
        limits.enforce(self.count, limits.CONFIG_REPEATS, "layers", f"The config of {self._where}")
        self.eps = settings.norm_eps(self.config)
        self.kinds = settings.layer_types(self.config, self.count)
        if LINEAR in self.kinds and not self.family.linear_period:
            raise FormatError(f"The config of {self._where} has {LINEAR} layers, which no {self.family.name} has.")
        self.windows = settings.windows(self.config, self.count)
        self.owners = settings.cache_owners(self.config, self.count)
        self.per_layer_size = self._per_layer_size()
        self.per_layer = self._per_layer() if self.per_layer_size else {}
        activation = self.config.get(self._decoder.activation_key, "silu")
        if activation not in ACTIVATIONS:
            raise ArgumentError(f"The reference has no activation {activation!r}, only {', '.join(ACTIVATIONS)}.")
        adds_one = self.family.norms_add_one or self._decoder.offsets_outer_norms
        self._common = Recipe(self.eps, 1.0 if adds_one else 0.0, activation=activation)
        self.widths: list[int] = []  # of each layer's keys; 0 where it has no KV cache
        self.layers = [self._layer(index) for index in range(self.count)]
        if extra := [name for name in self._listing.rows if name.startswith(f"{self._prefix}layers.{self.count}.")]:
            raise FormatError(f"{self._where} has {extra[0]!r}, but its config states {self.count} layers.")

        head = find_output_head(checkpoint, table) or (table if stated_tie(self.config) else None)
        post = self._take(self._prefix, {"norm.weight": (self.hidden,)})
        post["lm_head.weight"], *_ = self._take("", {head or "lm_head.weight": self.embeddings.shape}).values()
        self.post = self._common._replace(logit_cap=float(self.config.get("final_logit_softcapping", 0))), post

    def _stated(self, key: str) -> int:
        if (value := settings.positive(self.config, key)) is None:
            raise FormatError(f"The config of {self._where} lacks {key}. Pass the model's own as config=.")
        return value

    def _take(self, prefix: str, shapes: Shapes) -> Tensors:
        tensors = {}
        for name, shape in shapes.items():
            row = self._listing.rows.get(prefix + name)
            array = None if row is None else self._listing.array(row)
            if array is None or array.shape != shape:
                found = "lacks it" if array is None else f"has {shape_text(array.shape)}"
                raise FormatError(
                    f"The model needs {prefix + name!r} of shape {shape_text(shape)}, but {self._where} {found}. "
                    "wb.diagnose can say why."
                )
            tensors[name] = readable(prefix + name, array)
            if not array.dtype.is_floating:
                raise FormatError(f"{prefix + name!r} cannot be used as a weight: it is {array.dtype}.")
        return tensors

    def _per_layer_size(self) -> int:
        name = f"{self._prefix}per_layer_projection_norm.weight"
        stated = settings.positive(self.config, "hidden_size_per_layer_input")
        return stated or (self._listing[name].size if name in self._listing else 0)

    def _per_layer(self) -> Tensors:
        width = self.count * self.per_layer_size
        shapes: Shapes = {
            "embed_tokens_per_layer.weight": (self.vocabulary, width),
            "per_layer_model_projection.weight": (width, self.hidden),
            "per_layer_projection_norm.weight": (self.per_layer_size,),
        }
        return dict(zip(("table", "projection", "norm"), self._take(self._prefix, shapes).values(), strict=True))

    def _layer(self, index: int) -> tuple[Recipe, Tensors]:
        prefix = f"{self._prefix}layers.{index}."
        names = [name for name in self._listing.rows if name.startswith(prefix)]
        found = {name.removeprefix(prefix): self._listing[name].shape for name in names}
        build = self._linear_layer if self.kinds[index] == LINEAR else self._attention_layer
        recipe, tensors = build(index, prefix, found)
        spare = [name for name in found if name not in tensors and not DERIVED_BUFFER.search(name)]
        if spare := [prefix + name for name in spare if not (recipe.shares_cache and _SHARED_AWAY.match(name))]:
            raise FormatError(
                f"{self._where} has {some(spare)}, which no {self.family.name} layer uses. Merge or drop them."
            )
        return recipe, tensors

    def _linear_layer(self, index: int, prefix: str, found: Shapes) -> tuple[Recipe, Tensors]:
        hidden, key_heads = self.hidden, self._stated("linear_num_key_heads")
        channels = _side(found, "linear_attn.in_proj_qkv.weight")
        taps = _side(found, "linear_attn.conv1d.weight", -1)
        heads, value_size = _side(found, "linear_attn.A_log"), _side(found, "linear_attn.norm.weight")
        values = heads * value_size
        shapes: Shapes = {
            "linear_attn.A_log": (heads,),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.norm.weight": (value_size,),
            "linear_attn.in_proj_qkv.weight": (channels, hidden),
            "linear_attn.conv1d.weight": (channels, 1, taps),
            "linear_attn.in_proj_a.weight": (heads, hidden),
            "linear_attn.in_proj_b.weight": (heads, hidden),
            "linear_attn.in_proj_z.weight": (values, hidden),
            "linear_attn.out_proj.weight": (hidden, values),
        }
        tensors = self._take(prefix, shapes | self._shapes(found, {}, {}))
        key_size = settings.positive(self.config, "linear_key_head_dim") or (channels - values) // (2 * key_heads)
        if min(key_size, values, taps) < 1 or heads % key_heads or channels != 2 * key_heads * key_size + values:
            raise FormatError(
                f"{prefix}linear_attn has {channels} channels and {heads} value heads of {value_size}, which does not "
                f"fit the config's {key_heads} key heads of {key_size}. Pass the model's own as config=."
            )
        self.widths.append(0)
        return self._common._replace(state_shapes=[(1, taps - 1, channels), (1, heads, key_size, value_size)]), tensors

    def _attention_layer(self, index: int, prefix: str, found: Shapes) -> tuple[Recipe, Tensors]:
        config, decoder, shares = self.config, self._decoder, self.owners[index] != index

        # Gemma 4's head size differs by layer, and the norm of the queries shows it most surely.
        head_size = _side(found, "self_attn.q_norm.weight") or settings.positive(config, "head_dim")
        head_size = head_size or self.hidden // self._stated("num_attention_heads")
        width = self.widths[self.owners[index]] if shares else _side(found, "self_attn.k_proj.weight")
        queries = _side(found, "self_attn.q_proj.weight") // (2 if decoder.gates_attention else 1)
        self.widths.append(width)
        tensors = self._take(prefix, self._attention_shapes(found, head_size, queries, width, index))
        if not width or width % head_size or queries % width:
            raise FormatError(f"{prefix} has {queries} query and {width} key rows, which are no heads of {head_size}.")

        rope, rotated = self._rotary_settings(index), head_size
        if decoder.rotates_part_of_head:
            rotated = int(head_size * rope.get("partial_rotary_factor", config["partial_rotary_factor"]))
        frequencies, rotary_scale = _rotary(rope, rotated)
        divisor = (decoder.attention_scale_key and config.get(decoder.attention_scale_key)) or head_size
        scales_input = decoder.scales_embeddings and index == 0 and not self.per_layer
        recipe = self._common._replace(
            head_size=head_size,
            attention_scale=divisor**-0.5 if decoder.scales_attention else 1.0,
            frequencies=frequencies.tolist(),
            rotary_scale=rotary_scale,
            input_scale=self.hidden**0.5 if scales_input else 1.0,
            norms_outputs=decoder.norms_outputs,
            norms_values=decoder.norms_values,
            shares_cache=shares,
            gates_attention=decoder.gates_attention,
        )
        return recipe, tensors

    def _attention_shapes(self, found: Shapes, head_size: int, queries: int, width: int, index: int) -> Shapes:
        hidden, shares = self.hidden, self.owners[index] != index
        gates = queries if self._decoder.gates_attention else 0
        linear: Shapes = {"self_attn.q_proj": (queries + gates, hidden), "self_attn.o_proj": (hidden, queries)}
        norms: dict[str, int] = {}
        if not shares:
            linear["self_attn.k_proj"] = width, hidden
            if self.windows[index] or not self.config.get("attention_k_eq_v"):
                linear["self_attn.v_proj"] = width, hidden
        if self._decoder.norms_q_and_k:
            norms |= {f"self_attn.{side}_norm": head_size for side in ("q" if shares else "qk")}
        return self._shapes(found, linear, norms)

    def _shapes(self, found: Shapes, linear: Shapes, norms: dict[str, int]) -> Shapes:
        """A layer's tensors: the linear modules and norms that are given, and those around its attention."""
        hidden, inner = self.hidden, _side(found, "mlp.gate_proj.weight")
        linear |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
        norms |= {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if self._decoder.norms_outputs:
            norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
        if size := self.per_layer_size:
            linear |= {"per_layer_input_gate": (size, hidden), "per_layer_projection": (hidden, size)}
            norms["post_per_layer_input_norm"] = hidden
        shapes: Shapes = {f"{module}.weight": shape for module, shape in linear.items()}
        shapes |= {f"{module}.weight": (size,) for module, size in norms.items()}
        shapes |= {f"{module}.bias": shape[:1] for module, shape in linear.items() if f"{module}.bias" in found}
        return shapes | ({"layer_scalar": (1,)} if "layer_scalar" in found else {})

    def _rotary_settings(self, index: int) -> dict[str, Any]:
        """From `rope_parameters`, or from the separate keys that configs had before it."""
        config, kind = self.config, SLIDING if self.windows[index] else FULL
        stated = config.get("rope_parameters", {})
        by_kind = FULL in stated or SLIDING in stated
        older = {"rope_theta": config.get("rope_theta", 1e4), **config.get("rope_scaling", {})}
        if self._decoder.local_rope_key and kind == SLIDING:
            older = {"rope_theta": config.get(self._decoder.local_rope_key, 1e4)}
        elif not stated:
            older |= self._decoder.global_rope
        return older | ((stated.get(kind) or {}) if by_kind else stated)


def _side(found: Shapes, name: str, axis: int = 0) -> int:
    """One side of a tensor's shape, or 0 for a tensor that is not there."""
    return (found.get(name) or (0,))[axis]


def _rotary(rope: Mapping[str, Any], head_size: int) -> tuple[Array, float]:
    """The angle that each pair of channels turns by for one position, and the scale of the result."""
    kind, factor = rope.get("rope_type", rope.get("type", "default")), rope.get("factor") or 1.0
    pairs = np.arange(head_size // 2)
    plain = float(rope["rope_theta"]) ** (-2 * pairs / head_size)
    if kind == "proportional":
        return plain / factor * (pairs < rope.get("partial_rotary_factor", 1) * head_size // 2), 1.0
    if kind in ("default", "linear"):
        return plain / (factor if kind == "linear" else 1), 1.0
    if kind not in ("llama3", "yarn") or "original_max_position_embeddings" not in rope or rope.get("mscale"):
        raise ArgumentError(f"The reference cannot make rotary embeddings from {dict(rope)}.")

    # Both slow the pairs that turn few times within the trained context, and blend into those that turn often.
    trained, scale = rope["original_max_position_embeddings"], 1.0
    if kind == "llama3":
        turns = trained * plain / (2 * math.pi)
        slowed = np.interp(turns, [rope.get("low_freq_factor", 1), rope.get("high_freq_factor", 4)], [1, 0])
    else:
        turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
        low, high = head_size * np.log(trained / (2 * math.pi * turns)) / (2 * math.log(rope["rope_theta"]))
        low, high = (math.floor(low), math.ceil(high)) if rope.get("truncate", True) else (low, high)
        slowed = np.interp(pairs, [max(low, 0), max(min(high, head_size - 1), max(low, 0) + 1e-3)], [0, 1])
        scale = rope.get("attention_factor") or 0.1 * math.log(max(factor, 1)) + 1
    return plain * (1 - slowed + slowed / factor), scale
