"""Which part of a checkpoint a tensor belongs to: weights, optimiser state or the rest, and which network's."""

import re
from enum import IntEnum, StrEnum


class Part(IntEnum):
    """In the order in which they are shown."""

    WEIGHTS = 0
    OPTIMISER = 1
    BUFFERS = 2  # what a model keeps but does not learn: running statistics, masks, position ids
    COPIES = 3  # averaged weights, kept beside the trained ones
    TRAINING = 4  # schedulers, loss scalers, counters and random states


class Tower(StrEnum):
    """A multimodal model's other networks, whose blocks have the same names as the language model's."""

    VISION = "vision"
    AUDIO = "audio"


# Every pattern serves for a name as it is, and for one with * in place of its numbers.
_OPTIMISER_SLOTS = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "exp_inf", "momentum_buffer"),
    *("square_avg", "acc_delta", "grad_avg"),
)
# TensorFlow 1 names a slot after its variable and its optimiser, as in dense/kernel/Adam_1.
_TENSORFLOW_SLOTS = (
    *("Adam", "AdamW", "Adadelta", "Adagrad", "Ftrl", "Momentum", "RMSProp", "adam_m", "adam_v"),
    *("Adafactor", "AdamWeightDecayOptimizer"),
)
OPTIMISER = re.compile(
    r"(?<![^./])(?:\w+_)?(?:optim(?:i[sz]ers?)?(?:_\w+|\d+|[GD])?|opt_states?|param_groups)(?![^./])"
    r"(?!/_trainable_variables/)"  # TensorFlow may reach a Keras 3 model's own weights through its optimiser
    r"|(?<![^./])state[./](?:\d+|\*)[./](?!weight$|bias$)[^./]+$"  # torch's layout, under any key
    r"|(?<![^./])(?:weight|bias)\.step$|(?<![^./])(?:kernel|bias|scale|embedding)/(?:mu|nu|trace)$"  # by parameter
    r"|(?:^[^./]+|(?<![^./])blobs\.[^.]+)_[wbs]_momentum$"  # Caffe2's, of a weight, a bias or a scale
    r"|/_(?:iterations|learning_rate)$"  # Keras 3's, in a TensorFlow checkpoint
    rf"|(?<![^./])(?:{'|'.join(_OPTIMISER_SLOTS)})$"
    rf"|(?-i:/(?:{'|'.join(_TENSORFLOW_SLOTS)})(?:_\d|_\*)?$|(?<![^/])beta[12]_power(?:_\d+|_\*)?$)",
    re.I,
)
# Buffers that a model works out by itself, so that it loses nothing where they are absent.
DERIVED_BUFFER = re.compile(
    r"(?<![^./])(position_ids|token_type_ids|(original_)?inv_freq|(cos|sin)_cached|freqs_cis|rope[._]freqs(\.weight)?"
    r"|masked_bias|causal_mask|attn_mask|tril|num_batches_tracked|relative_position_index|_float_tensor"
    r"|total_ops|total_params)$"
)
CAUSAL_MASK = re.compile(r"(?<![^./])(attn|attention|crossattention)\.bias$")  # where it has four axes, as in GPT-2
RUNNING_STATISTIC = re.compile(r"(?<![^./])((running|moving)_(mean|var|variance)$|batch_stats[./])")
AVERAGED_COPY = re.compile(
    r"(?<![a-z])(ema|ExponentialMovingAverage|swa|averaged|shadow|avg_model|model_avg|^avg(?![^./]))(?![a-z])", re.I
)
TRAINING_STATE = re.compile(
    r"^(\w*schedul\w*|(grad|amp|loss)_scaler|callbacks|loops|rngs?|\w*rng_state\w*|hyper_parameters)(?![^./])"
    r"|^(epoch|(global_)?step|iter(ation|_num)?|best_\w+|\w*loss|scaler\._?scale|save_counter)$"
    r"|(?<![^/])keras_api/metrics/|^_?(compile_)?metrics/.*vars/",
    re.I,
)
# What an ONNX exporter calls a graph's own constants, and the weights whose names it has lost.
GRAPH_CONSTANT = re.compile(r"^/.*_output_\d+$|^(onnx::)?Constant_\d+$|^onnx::(?!MatMul|Conv|Gemm|LSTM|GRU)\w+_\d+$")
FOLDED_WEIGHT = re.compile(r"^onnx::(MatMul|Conv\w*|Gemm|LSTM|GRU)_\d+$")
ADAPTER = re.compile(r"(?<![^./])(lora_\w+|lora[AB]|lora|modules_to_save|ia3_l)(?![^./])")
DRAFT_LAYERS = re.compile(r"(?<![^./])mtp(?![^./])")  # for speculative decoding; the model runs without them
_TOWERS = {
    Tower.VISION: re.compile(
        r"(?<![a-z])(vision|visual|image(?=_(encoder|model|tower|embed|proj))|vpm)(?![a-z])|^v\.blk\."
    ),
    Tower.AUDIO: re.compile(r"(?<![a-z])(audio|speech)(?![a-z])|^a\.blk\."),
}


def part_of(name: str, axes: int) -> Part:
    """What a tensor with this name and number of axes belongs to.

    >>> part_of("opt.state.12.exp_avg", 2), part_of("h.0.attn.bias", 4), part_of("h.0.attn.c_attn.bias", 1)
    (<Part.OPTIMISER: 1>, <Part.BUFFERS: 2>, <Part.WEIGHTS: 0>)
    """
    if OPTIMISER.search(name):
        return Part.OPTIMISER
    if TRAINING_STATE.search(name):
        return Part.TRAINING
    if DERIVED_BUFFER.search(name) or RUNNING_STATISTIC.search(name) or (axes == 4 and CAUSAL_MASK.search(name)):
        return Part.BUFFERS
    return Part.COPIES if AVERAGED_COPY.search(name) else Part.WEIGHTS


def is_training_state(name: str) -> bool:
    """Whether it is needed only to resume training."""
    return bool(OPTIMISER.search(name) or TRAINING_STATE.search(name))


def is_side_copy(prefix: str) -> bool:
    """Whether what lies under this prefix mirrors the weights and is not them: averages, or an optimiser's."""
    return bool(AVERAGED_COPY.search(prefix) or OPTIMISER.search(prefix))


def tower_of(name: str) -> Tower | None:
    """The network that a tensor or module belongs to; None for the language model, and where there is only one.

    >>> tower_of("model.vision_tower.encoder.layers.0.mlp.fc1.weight"), tower_of("model.layers.0.mlp.up_proj.weight")
    (<Tower.VISION: 'vision'>, None)
    """
    return next((tower for tower, pattern in _TOWERS.items() if pattern.search(name)), None)
