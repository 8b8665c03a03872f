"""Tensors in which all zeros, or an Inf, is usual and no sign of damage."""

import re

# Words such as "mask" count only in a name's last segment: `mask_decoder.fc.weight` is an ordinary weight.
MAY_BE_ZERO = re.compile(
    r"lora[_.]?(b|up|embedding_a)|token_type"  # untrained
    r"|optimizer|opt_states?\b|(^|[./])state[./]\d+[./]"  # an optimiser's state
    r"|(bias|zero|mask|_token|exp_avg|momentum|cache|constant)[^./]*$",
    re.I,
)
MASK = re.compile(r"mask[^./]*$|\battn\.bias$", re.I)  # GPT-2's attn.bias is a mask, and its c_attn.bias is not
# One number that starts at Inf: a best loss, an observer's range, a Lightning callback's score, an ONNX constant.
SCALAR_STATE = re.compile(r"best|m(in|ax)_(val|loss)|^callbacks\.|constant|onnx::", re.I)
