"""What particular kinds of layer call their tensors. Each pattern serves too for a name with * for its numbers."""

import re

# A last segment that says what kind of tensor this is, and not which one.
LEAF = re.compile(r"weight|bias|scale|zero|absmax|running_|exp_avg|num_batches|quant_|g_idx|inv_freq|position_ids")
WEIGHT = re.compile(r"(weight(_(v|orig|[ih]h\w*))?|(kernel|/weights)(:0)?|original1|(?<![^./])w(_0)?)$")
KERNEL = re.compile(r"(kernel|/weights)(:0)?$")  # with the outputs on the last axis
TABLE_LEAF = re.compile(r"[./](weight|embeddings?)$")

# The parts that weight_norm, spectral_norm and pruning keep in place of a weight.
PARAMETRISED = re.compile(r"(?<![^.])(weight_(g|v|u|orig|mask)|parametrizations\.weight\..+)$")
NEWER_WEIGHT_NORM = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}

RECURRENT = re.compile(r"(?<![^.])(weight|bias)_[ih]h_l(\d+)(_reverse)?$")
RECURRENT_CELLS = {1: "RNN", 3: "GRU", 4: "LSTM"}  # by the number of gates

T5_GATED_MLP = re.compile(r"(?<![^.])wi_[01](?=\.)")
IN_RESIDUAL_STAGE = re.compile(r"(?<![^.])(layer|res)\d\.\d+\.")
FIRST_IN_RESIDUAL_BLOCK = re.compile(rf"{IN_RESIDUAL_STAGE.pattern}conv1\.weight$")
NUMBERED_LINEAR = re.compile(r"(?<![a-z])(fc|linear|lin)_?\d")
PLAIN_CLASSIFIER = re.compile(r"(fc|fc1000|head|classifier|linear)\.")  # a detector's heads have longer names
UNET_ENDS = ("conv_in", "conv_out")

# What comes before a block's number.
LIST_OF_BLOCKS = re.compile(r"(?<![^./])(layers?|blocks?|blk|h)[./_]$")
