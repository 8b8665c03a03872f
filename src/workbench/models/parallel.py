"""How tensor parallelism cuts a model's tensors. No checkpoint records it: it is known from each trainer's code."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.core.tiles import Shape


class Cut(NamedTuple):
    """How the ranks' slices make one tensor."""

    axis: int | None  # None where every rank holds a whole copy
    parts: tuple[int, ...] = (1,)  # the relative sizes of what a slice holds end to end, such as gate and up
    copies: int = 1  # how many neighbouring ranks hold the same slice


WHOLE, ROWS, COLUMNS = Cut(None), Cut(0), Cut(1)
GATED_ROWS = Cut(0, (1, 1))

_META_QUERY, _META_OUTPUT = "layers.0.attention.wq.weight", "layers.0.attention.wo.weight"
_META_TABLE, _META_HEAD, _META_NORM = "tok_embeddings.weight", "output.weight", "norm.weight"
META_TELLTALES = (_META_QUERY, _META_OUTPUT, _META_TABLE, _META_HEAD, _META_NORM)  # their shapes show the ranks' count
_FEWEST_META_KV_HEADS = 8  # of any Llama that Meta released
_META_CUTS = (
    (re.compile(r"layers\.\d+\.(attention\.wq|feed_forward\.w[13])\.weight|output\.weight"), ROWS),
    (re.compile(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight"), COLUMNS),
    (re.compile(r"(layers\.\d+\.(attention|ffn)_)?norm\.weight|.*rope\.freqs"), WHOLE),
)
_META_KEY_OR_VALUE = re.compile(r"layers\.\d+\.attention\.w[kv]\.weight")

# Megatron Core's names, then those of Megatron-LM's older models.
_ATTENTION = r"\.(self_|inter_|cross_)?attention"
_MLP_IN = re.compile(r"(?P<mlp>.*\.mlp)\.(?P<layer>linear_fc1|dense_h_to_4h)\.(weight|bias)")
_MLP_OUT = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
_ROW_PARALLEL = rf"({_ATTENTION}\.(linear_proj|dense)|\.mlp\.(linear_fc2|dense_4h_to_h))"
_OLD_FUSED = re.compile(rf"{_ATTENTION}\.(query_key_value|key_value)\.(weight|bias)$")
_MEGATRON_CUTS = (
    (re.compile(rf"{_ATTENTION}\.(linear_qkv|linear_q|linear_kv|query)\.(weight|bias)$"), ROWS),
    (re.compile(r"(^|\.)(word_embeddings\.weight|output_layer\.(weight|bias))$|^lm_head\.bias$"), ROWS),
    (re.compile(rf"{_ROW_PARALLEL}\.weight$"), COLUMNS),
    (re.compile(rf"{_ROW_PARALLEL}\.bias$"), WHOLE),  # it is added once the ranks' outputs are summed
    (re.compile(r"(^|\.)(position|tokentype)_embeddings\.weight$|\.router\.weight$|\.inv_freq$"), WHOLE),
    (re.compile(r"(^|\.)(pooler\.dense|lm_head\.(dense|layer_?norm|norm)|binary_head)\.(weight|bias)$"), WHOLE),
    (
        re.compile(
            r"\.(input|final|pre_mlp|pre_cross_attn|post_(inter_)?attention|[qk])_(layer)?norm\.(weight|bias)$"
            r"|\.layer_norm_(weight|bias)$"  # Transformer Engine fuses a norm into the next layer
        ),
        WHOLE,
    ),
)


def _size(params: Mapping[str, Any], key: str) -> int:
    return value if type(value := params.get(key)) is int and value > 0 else 0


def _meta_head_size(params: Mapping[str, Any]) -> int:
    heads = _size(params, "n_heads")
    return _size(params, "head_dim") or (_size(params, "dim") // heads if heads else 0)


def meta_rank_count(shapes: Mapping[str, Shape], params: Mapping[str, Any]) -> int | None:
    """How many ranks share a model of Meta's, from one rank's shapes and the params.json, which may be empty.

    It is None where nothing tells.

    >>> meta_rank_count({_META_OUTPUT: (8192, 1024)}, {})
    8
    >>> meta_rank_count({_META_TABLE: (99, 8), _META_NORM: (16,)}, {})
    2
    >>> meta_rank_count({_META_OUTPUT: (4096, 2048)}, {"n_heads": 16, "head_dim": 128})
    1
    """
    matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2 and 0 not in shape}
    counts = []
    if output := matrices.get(_META_OUTPUT) or matrices.get(_META_QUERY, ())[::-1]:
        width, own_head_rows = output
        head_rows = _size(params, "n_heads") * _meta_head_size(params) or width
        if head_rows % own_head_rows == 0:
            return head_rows // own_head_rows
        counts.append(1)  # its heads do not make up its width, so only the token table can show a cut
    if _META_TABLE not in matrices:
        return max(counts, default=None)

    # Llama 1 and 2 cut the table's width, and Llama 3 its tokens. So a table of the whole width tells nothing.
    table_rows, table_width = matrices[_META_TABLE]
    if len(shapes.get(_META_NORM, ())) == 1:
        (whole_width,) = shapes[_META_NORM]
        if table_width < whole_width:
            counts.append(_times(table_width, whole_width))
    if _META_HEAD in matrices:
        scored_tokens, head_width = matrices[_META_HEAD]
        tokens = max(table_rows, _size(params, "vocab_size"))
        is_classifier = table_width >= head_width and table_rows != scored_tokens
        if scored_tokens < tokens and not is_classifier:
            counts.append(_times(scored_tokens, tokens))
    return max(counts, default=None)


def _times(part: int, whole: int) -> int:
    return whole // part if whole and whole % part == 0 else 1


def meta_cut(name: str, shapes: Mapping[str, Shape], params: Mapping[str, Any], ranks: int) -> Cut | None:
    """The cut of a tensor in Meta's Llama, given one rank's shapes. None where it is not known."""
    shape = shapes[name]
    if name == _META_TABLE and len(shape) == 2 and _META_NORM in shapes:
        return ROWS if shape[1:] == shapes[_META_NORM] else COLUMNS  # Llama 3 cuts the tokens, 1 and 2 the width
    if _META_KEY_OR_VALUE.fullmatch(name) and len(shape) == 2:
        # With more ranks than key/value heads, neighbours hold the same head.
        if not _size(params, "n_kv_heads"):
            return ROWS if ranks <= _FEWEST_META_KV_HEADS else None
        rows = _size(params, "n_kv_heads") * _meta_head_size(params)
        return Cut(0, copies=shape[0] * ranks // rows) if rows and shape[0] and shape[0] * ranks % rows == 0 else None
    return next((cut for pattern, cut in _META_CUTS if pattern.fullmatch(name)), None)


def megatron_cut(name: str, shapes: Mapping[str, Shape], version: float) -> Cut | None:
    """The cut of a tensor in Megatron, given one rank's shapes and the checkpoint's version. None where not known."""
    if found := _MLP_IN.fullmatch(name):
        rows, inner = shapes[name][:1], shapes.get(f"{found['mlp']}.{_MLP_OUT[found['layer']]}.weight", ())[1:]
        if len(inner) != 1:
            return None
        # A gated MLP has twice the rows: each rank's share of the gate, then its share of the up projection.
        if rows == (2 * inner[0],):
            return GATED_ROWS
        return ROWS if rows == inner else None
    if _OLD_FUSED.search(name):
        return ROWS if version >= 1 else None  # since version 1, a slice goes head by head
    return next((cut for pattern, cut in _MEGATRON_CUTS if pattern.search(name)), None)
