"""Yes-or-no questions about one name, for code that weighs evidence. The name's numbers may be folded to *.

`roles.role_of` gives one sure answer or none. These also cover what lies inside a module, such as
`q_proj.lora_A.weight`, and looser classes, such as any table or any head.
"""

import re
from functools import lru_cache

from workbench.models import roles
from workbench.models.parts import CAUSAL_MASK, DERIVED_BUFFER
from workbench.models.roles import LOOKUP_TABLES, Role, role_of

# Mamba's in_proj is no attention, so that name counts only where `role_of` says so.
_ROLE_OF_MODULE = {
    **{name.lower(): role for role in (Role.QUERY, Role.KEY, Role.VALUE) for name in roles.NAMES[role]},
    **{name.lower(): Role.QKV for name in roles.QKV_FUSED if name != "in_proj"},
    **dict.fromkeys(roles.SURE_TOKEN_TABLES, Role.TOKEN_TABLE),
}
_ATTENTION_ROLES = (Role.QUERY, Role.KEY, Role.VALUE, Role.ATTENTION_OUTPUT)
_HEAD_BIASES = ("predictions.bias", "final_logits_bias")  # BERT and BART keep these beside the head
_TOKEN_SCORES = ("lm_", "embed", "vocab", "predictions.", "logits_")
_POSITIONS = re.compile(r"(?<![a-z])(pos|wpe|positions?|positional)(?![a-z])", re.I)
_TABLE = re.compile(r"emb|relative_attention_bias|_tokens?\b", re.I)
_BLOCK = re.compile(r"(layers?|blocks?|blk|(?<![a-z])h|stages?|encoders?|decoders?|resnets)\d*[./_]\*", re.I)
_LAST_LAYER = re.compile(
    r"(?<![^./])(\w*head|heads|\w*classifier|fc|score|logits|output|out|last_linear)(?![^./])", re.I
)
_TASK_HEAD = re.compile(
    r"(?<![^./])(cls|pooler|seq_relationship|sop_classifier|vocab_\w+|qa_outputs|pre_classifier|v_head|value_head"
    r"|multiple_choice_head|discriminator_predictions|generator_predictions|lm_head[./]\w+(?=[./]))(?![^./])"
)
_PERHAPS_A_TABLE = re.compile(r"(emb|relative_attention_bias|table|token|queries|codebook)[^.]*\.weight$")
_NOT_A_TABLE = re.compile(r"proj|conv|linear|pos_bias_|mlp|(?<![^./])\*\.weight$")
_OTHER_POSITIONS = re.compile(r"(?<![^./])(pe|te|temporal_embed\w*|time_embed)$")  # sinusoids, and a video's frames
_WINDOW_BUFFER = re.compile(r"relative_(coord|position_index)|attn_mask|rel_pos_[hw]")
_TEXT = re.compile(r"text|language|wpe|embed_positions")
_PATCHES = re.compile(r"image|img|patch|cls_token|pos_embed\b|relative_position_bias")


def module_of(name: str) -> str:
    """A name without its last segment."""
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


@lru_cache(maxsize=1 << 14)
def _role_around(name: str) -> Role | None:
    """The tensor's role, or else that of the innermost module around it that has one."""
    if role := role_of(name):
        return role
    segments = reversed(re.split("[./]", name.lower()))
    return next(filter(None, map(_ROLE_OF_MODULE.get, segments)), None)


def is_query(name: str) -> bool:
    return _role_around(name) is Role.QUERY


def is_key(name: str) -> bool:
    return _role_around(name) is Role.KEY


def is_value(name: str) -> bool:
    return _role_around(name) is Role.VALUE


def is_key_or_value(name: str) -> bool:
    return _role_around(name) in (Role.KEY, Role.VALUE)


def is_fused_qkv(name: str) -> bool:
    return _role_around(name) is Role.QKV


def is_attention(name: str) -> bool:
    return bool(roles.ATTENTION.search(name)) or _role_around(name) in _ATTENTION_ROLES


def is_mlp(name: str) -> bool:
    return bool(roles.MLP.search(name))


def is_norm(name: str) -> bool:
    return bool(roles.NORM.search(name))


def is_token_table(name: str) -> bool:
    """Whether this is the token table, or lies inside it.

    >>> is_token_table("word_embedding.weight"), is_token_table("wte.base_layer.weight"), is_token_table("wpe.weight")
    (True, True, False)
    """
    return _role_around(name) is Role.TOKEN_TABLE


def is_sure_token_table(name: str) -> bool:
    """As `is_token_table`, without the names that a first Linear may have too, such as `embed`."""
    known = roles.known_ending(name)
    return is_token_table(name) and not (known and known[1] in roles.VAGUE_TOKEN_TABLES)


def is_positional(name: str) -> bool:
    return bool(_POSITIONS.search(name))


def is_table(name: str) -> bool:
    """Whether its rows are looked up, for tokens, positions or anything else, and not multiplied."""
    return bool(_TABLE.search(name)) or is_positional(name) or is_token_table(name)


def may_be_looked_up(name: str) -> bool:
    """Whether this matrix may be looked up or added, and not multiplied. In doubt, it may."""
    return role_of(name) in LOOKUP_TABLES or bool(_PERHAPS_A_TABLE.search(name))


def is_position_table(name: str) -> bool:
    """Whether it has a row for each position, and is not a layer or a mask that works on positions."""
    if _NOT_A_TABLE.search(name) or DERIVED_BUFFER.search(name) or _WINDOW_BUFFER.search(name):
        return False
    return is_positional(name) or bool(_OTHER_POSITIONS.search(name))


def is_sized_by_positions(name: str) -> bool:
    """Whether it is a mask or an index whose size follows the length of a sequence, an image or a window."""
    if "inv_freq" in name:  # sized by the head
        return False
    return any(pattern.search(name) for pattern in (DERIVED_BUFFER, CAUSAL_MASK, _WINDOW_BUFFER))


def is_about_text(name: str) -> bool:
    return bool(_TEXT.search(name))


def is_about_patches(name: str) -> bool:
    """Whether it belongs to a network that cuts images into a grid of patches."""
    return bool(_PATCHES.search(name))


def is_lm_head(name: str) -> bool:
    """Whether this is a tensor of the layer that scores tokens."""
    return role_of(name) is Role.HEAD or name.endswith(_HEAD_BIASES)


def is_sure_lm_head(name: str) -> bool:
    """As `is_lm_head`, without the names that any last layer may have, such as `head` or `output_layer`."""
    return is_lm_head(name) and any(word in name for word in _TOKEN_SCORES)


def is_last_layer(name: str) -> bool:
    """Whether it has a usual name for a network's last layer. Blocks use some of these names too."""
    return bool(_LAST_LAYER.search(name))


def is_task_head(name: str) -> bool:
    """Whether it is a head for one task. Those often have the shape of another task's head by chance."""
    return bool(_TASK_HEAD.search(name))


def is_any_head(name: str) -> bool:
    return is_last_layer(name) or is_task_head(name) or is_lm_head(name)


def is_in_block(folded_name: str) -> bool:
    """Whether a name, with * for its numbers, lies in a numbered block."""
    return bool(_BLOCK.search(folded_name))
