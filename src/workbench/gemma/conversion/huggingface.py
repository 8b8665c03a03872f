"""Gemma, PaliGemma and RecurrentGemma as transformers names them.

No norm is shifted by one and no row is permuted for RoPE: both sides agree on those.
"""

from functools import partial
from statistics import mode

from workbench.core.listing import Listing
from workbench.core.text import number
from workbench.core.types import Array
from workbench.formats.sbs.index import Entry, Scope
from workbench.gemma.conversion.derivations import (
    Derivation,
    ModelSizes,
    Naming,
    fuse_qkv,
    interleaves_qkv,
    join,
    no_bias,
)
from workbench.models import gemma
from workbench.models.parts import DERIVED_BUFFER, tower_of
from workbench.models.roles import Role, role_of


def _times(factor: float, offset: float, values: Array) -> Array:
    return (values + offset) * factor - offset


class HuggingFace(Naming):
    title = "Hugging Face"

    def __init__(self, listing: Listing, query_scalar: float | None = None, tied: bool = True) -> None:
        super().__init__(listing)
        self.query_scalar = query_scalar
        names = listing.names.tolist()
        self._text = [found for name in names if not tower_of(name) and (found := gemma.TEXT.match(name))]
        self.root = mode([found["root"] for found in self._text] or ["model."])
        self.tower, self.projector = (
            mode([found[0] for found in map(pattern.match, names) if found] or [default])
            for pattern, default in (
                (gemma.TOWER, "vision_tower.vision_model."),
                (gemma.PROJECTOR, "multi_modal_projector."),
            )
        )
        self.table = f"{self.root}embed_tokens.weight"
        self.head = next((name for name in names if name.endswith(".weight") and role_of(name) is Role.HEAD), None)
        if tied and self.head and self.table not in listing:  # safetensors keeps either one of a tied pair
            self.table, self.head = self.head, None

    def recognised(self) -> int:
        return len(self._text)

    def sizes(self) -> ModelSizes:
        layers = max((int(found["layer"]) + 1 for found in self._text if found["layer"]), default=0)
        positions, _ = gemma.COPIED["img_pos_emb"]
        rows, width = self.size_of(self.table, -2), self.size_of(self.table, -1)
        return ModelSizes(rows, width, layers, patches=self.size_of(self.tower + positions, 0))

    def part_of(self, name: str) -> str:
        if DERIVED_BUFFER.search(name) or gemma.SPARE.search(name):
            return "spare"
        if name.startswith((self.tower, self.projector)):
            return "vit"
        return "llm" if name.startswith(f"{self.root}layers.") else ""

    def _read(self, scope: Scope, name: str, shape: str) -> Derivation:
        griffin = scope.config.family == "griffin"
        before_mlp = "pre_feedforward_layernorm" if scope.layer.post_norm else "post_attention_layernorm"
        name = name.format(
            attention="temporal_block" if griffin else "self_attn",
            mlp="mlp_block" if griffin else "mlp",
            first_norm="temporal_pre_norm" if griffin else "input_layernorm",
            second_norm="channel_pre_norm" if griffin else before_mlp,
        )
        prefix = {"llm": f"{self.root}layers.", "vit": f"{self.tower}encoder.layers."}.get(scope.kind)
        return self.read(f"{prefix}{scope.number}.{name}" if prefix else self.tower + name, scope.shape(shape))

    def derive(self, scope: Scope, entry: Entry, dialect: str) -> Derivation:
        read = partial(self._read, scope)
        if entry.name in gemma.COPIED:
            return read(*gemma.COPIED[entry.name])
        if scope.kind == "model":
            return self._outside_layers(scope, entry)
        leaf, columns = ("bias", "") if entry.name.endswith("_b") else ("weight", "E" if scope.kind == "vit" else "D")
        match entry.name:
            case "qkv_ein" | "qkv_ein_w" | "qkv_ein_b":
                rows = {"q": "NH", "k": "KH", "v": "KH"}
                q, k, v = (read(f"{{attention}}.{x}_proj.{leaf}", f"{rows[x]} {columns}") for x in rows)
                if scope.kind == "llm" and not scope.layer.use_qk_norm:
                    q = self._with_query_scale(q, scope, 0)
                return fuse_qkv(q, k, v, scope, interleaves_qkv(scope, dialect))
            case "query_norm":
                return self._with_query_scale(read("{attention}.q_norm.weight", "H"), scope, 1)
            case "att_ein":
                return read(*gemma.COPIED["att_w"]).reshape(scope.shape("D N H")).transpose(1, 0, 2)
            case "gating_ein" | "ffw_gat_b":
                halves = [read(f"{{mlp}}.{half}_proj.{leaf}", f"F {columns}") for half in ("gate", "up")]
                return join(halves, step="gate, then up")
            case "gr_conv_w":
                return read("temporal_block.conv_1d.weight", "G 1 W").view(*scope.shape("G W")).transpose(1, 0)
            case "gr_a":
                return read("temporal_block.rg_lru.recurrent_param", "G").softplus()
        gates = [f"temporal_block.rg_lru.{gate}_gate_{leaf}" for gate in ("input", "recurrent")]
        return join([read(name, "N B B").transpose(0, 2, 1) if columns else read(name, "N B") for name in gates])

    def _outside_layers(self, scope: Scope, entry: Entry) -> Derivation:
        def projector(name: str, shape: str) -> Derivation:
            return self.read(self.projector + name, scope.shape(shape))

        match entry.name, scope.config.family:
            case "c_embedding", _:
                return self.embedding(self.table, scope)
            case "c_final_norm", family:
                return self.read(f"{self.root}{'final_norm' if family == 'griffin' else 'norm'}.weight", entry.shape)
            case "img_emb_kernel", _:
                return self._read(scope, "embeddings.patch_embedding.weight", "E 3 P P").transpose(0, 2, 3, 1)
            case "img_head_kernel", "gemma3":
                return projector("mm_input_projection_weight", "E D").transpose(1, 0)
            case "img_head_kernel", _:
                return projector("linear.weight", "D E")
            case "img_head_bias", "gemma3":
                return no_bias(entry)
            case "img_head_bias", _:
                return projector("linear.bias", "D")
        return projector("mm_soft_emb_norm.weight", "E")

    def _with_query_scale(self, derivation: Derivation, scope: Scope, offset: int) -> Derivation:
        """gemma.cpp has two query scales to choose from. Any other is made up for in the weights."""
        if self.query_scalar in (None, scope.config.query_scalar):
            return derivation
        factor = (scope.config.query_scalar / self.query_scalar) ** 0.5  # type: ignore[operator]
        step = f"scale queries by {number(factor)}, for query_pre_attn_scalar {self.query_scalar:g}"
        return derivation.computed(partial(_times, factor, offset), step)
