"""Errors of a forward pass, from their text: what met what, and the likely reasons.

The causes have the names that a trace gives them, which sees the tensors themselves.
"""

from collections.abc import Callable, Iterator, Mapping
from math import prod

from workbench.core.text import plural, shape_text
from workbench.diagnosis.errors.known_sizes import known_channels, why_flattened_sizes_differ, why_sizes_differ
from workbench.diagnosis.errors.model_inputs import input_causes
from workbench.diagnosis.errors.notices import causes_in
from workbench.diagnosis.errors.operations import OPERATIONS, TRACE
from workbench.diagnosis.errors.pairs import CLIP_TOKENS, TEXT_WIDTHS
from workbench.diagnosis.errors.paste import Paste
from workbench.diagnosis.errors.templates import as_shape, matches
from workbench.diagnosis.records import Cause
from workbench.tracing.advice import BROADCASTING, for_channels, for_channels_last

Fields = Mapping[str, str]


def _cause(name: str, evidence: str, advice: str, also: str = "") -> Cause:
    return Cause(name, "fix_config", evidence.strip(), f"{advice} {TRACE}", also)


def _numbers(fields: Fields, keys: str) -> list[int]:
    """The fields with these letters, in this order. A number that ends the wording stands in for the last."""
    return [int(fields.get(key) or fields["last_number"]) for key in keys]


def _product(fields: Fields) -> Cause:
    if "first" in fields:
        rows, given = (1, 1, *as_shape(fields["first"]))[-2:]
        right = as_shape(fields["second"])
        taken, outputs = right[-2:] if len(right) > 1 else (prod(right), 1)
    else:
        rows, given, taken, outputs = _numbers(fields, "abcd")
    evidence = (
        f"({rows}, {given}) was multiplied by ({taken}, {outputs}), and the inner sizes differ. If the second is a "
        f"Linear's weight, that layer takes {plural(taken, 'feature')} and got {given:,}."
    )
    advice = f"Build the layer for {given} features, or change what comes before it to give {taken}."
    also = "After a flatten, the width follows the input's size. Otherwise two parts were made for different widths."
    if rows % CLIP_TOKENS == 0 and {given, taken} <= TEXT_WIDTHS.keys():
        evidence += (
            f" {rows} = {rows // CLIP_TOKENS} × {CLIP_TOKENS} tokens of a prompt, which suggests cross-attention: "
            f"the text is as wide as in {TEXT_WIDTHS[given]}, and the layer takes that of {TEXT_WIDTHS[taken]}."
        )
        advice = "Use a checkpoint, text encoder, ControlNet and LoRA that are all for one base model."
    elif given == 1 < taken and rows % taken == 0:
        batch = rows // taken
        evidence += f" {rows:,} = {batch:,} × {taken:,}, as when a pooled ({batch}, {taken}, 1, 1) is not flattened."
        advice, also = "Use x.flatten(1) before the layer.", ""
    elif 1 in (taken, outputs) and given > 1 and taken * outputs > 1000 and 2 * taken * outputs % given == 0:
        evidence += (
            f" {taken * outputs:,} = {given:,} × {2 * taken * outputs // given:,} / 2, as in a 4-bit weight that "
            "bitsandbytes packed, used here as an ordinary one."
        )
        advice = "Load the model through bitsandbytes' own layers, or use weights that are not quantised."
    elif given > 0 and taken > given and taken % given == 0 and rows % (taken // given) == 0:
        also += f" {taken:,} = {taken // given:,} × {given:,}, so the input may also lack a flatten: x.flatten(1)."
    elif rows == taken or given == outputs:
        also += " The other axis has the right size, so one of the two may need transposing."
    elif why := why_flattened_sizes_differ(taken, given):
        evidence += f" {why}"
    return _cause("inner sizes differ", evidence, advice, also)


def _batched_product(fields: Fields) -> Cause:
    taken, given = (shape_text(as_shape(fields[key])) for key in ("first", "second"))
    evidence = f"In a batched product, the second tensor starts with {given} where the first needs {taken}."
    advice = "The batch sizes must agree, and so must the inner sizes. The second may need .transpose(-2, -1)."
    return _cause("inner sizes differ", evidence, advice)


def _channels(fields: Fields) -> Cause:
    taken, given = _numbers(fields, "ab")
    shape = as_shape(fields.get("second", ""))
    evidence = f"A convolution takes {plural(taken, 'channel')} and got {given:,}"
    evidence += f", in {shape_text(shape)}." if shape else "."
    advice = for_channels(taken, given)
    known = known_channels(taken, given, len(shape))
    if move_axis := for_channels_last(taken, shape, channel_axis=1):
        advice = move_axis
    elif known:
        evidence += f" {known}"
        advice = f"Trained weights fix the {taken}, so give it an input that was made for this model."
        if taken == 3:
            advice += ' For an image, use .convert("RGB").'
    also = ""
    if shape[:1] == (1,) and not known:
        also = "An input that lacks an axis is taken as one sample, with its batch for channels. Use x.unsqueeze(1)."
    return _cause("wrong number of channels", evidence, advice, also)


def _norm_channels(fields: Fields) -> Cause:
    given, taken = _numbers(fields, "ab")
    evidence = f"A batch norm was built for {plural(taken, 'channel')} and got {given:,}."
    return _cause("wrong number of channels", evidence, f"Build it for {given}. It reads the channels from axis 1.")


def _norm(fields: Fields) -> Cause:
    taken, given = (shape_text(as_shape(fields[key])) for key in ("first", "second"))
    evidence = f"A norm was built for {taken} and got {given}."
    advice = "Build it for the input's width. A layer norm reads the last axes, and a group norm axis 1."
    return _cause("wrong number of features", evidence, advice, "Two parts may be from models of different widths.")


def _features(fields: Fields) -> Cause:
    taken = int(fields["a"])
    given = (0, *as_shape(fields["second"]))[-1] if "second" in fields else int(fields["last_number"])
    evidence = f"A layer takes {plural(taken, 'feature')} and got {given:,}."
    advice = f"Give it an input like those that it was built for, or build it for {given}."
    if "second" not in fields:
        return _cause("wrong number of features", evidence, advice)
    # Keras, whose passes cannot be traced. It says the same of a convolution's channels.
    why = known_channels(taken, given) or why_flattened_sizes_differ(taken, given)
    return Cause("wrong number of features", "fix_config", f"{evidence} {why}".strip(), advice)


def _broadcast(fields: Fields) -> Cause:
    if "first" in fields:
        first, second = (shape_text(as_shape(fields[key])) for key in ("first", "second"))
        return _cause("shapes do not broadcast", f"{first} met {second}.", BROADCASTING)
    a, b, axis = _numbers(fields, "abc")
    evidence = f"Two tensors met whose axis {axis} is {a:,} in one and {b:,} in the other. {why_sizes_differ(a, b)}"
    return _cause("shapes do not broadcast", evidence, BROADCASTING)


def _join(fields: Fields) -> Cause:
    if "first" in fields:
        evidence = f"{shape_text(as_shape(fields['first']))} was stacked with {shape_text(as_shape(fields['second']))}."
        return _cause("shapes do not join", evidence, "In a data loader, resize or pad each sample to one shape.")
    a, b = _numbers(fields, "ab")
    evidence = f"Tensors were joined that have {a:,} and {b:,} on an axis that must agree. {why_sizes_differ(a, b)}"
    advice = "Pad, crop or resize one of them."
    if abs(a - b) == 1:
        advice = "In a U-Net that halves its input n times, make each side of the input a multiple of 2ⁿ, such as 32."
    return _cause("shapes do not join", evidence, advice)


def _reshape(fields: Fields) -> Cause:
    sizes = as_shape(fields.get("sizes") or fields["first"])
    count = prod(as_shape(fields["second"])) if "second" in fields else _numbers(fields, "a")[0]
    fixed = prod(size for size in sizes if size != -1)
    wanted = f"a multiple of {fixed:,}" if -1 in sizes else f"{fixed:,}"
    evidence = f"{plural(count, 'value')} cannot take the shape {shape_text(sizes)}, which needs {wanted}."
    if "name" in fields:  # ComfyUI and its forks, as they merge a LoRA
        evidence = f"A LoRA's update does not fit the weight {fields['name']}: {evidence}"
        advice = "Use a LoRA that was trained for this base model, as SD 1.5, SDXL and Flux each need their own."
        return Cause("another base model", "fix_config", evidence, advice, "The program may be too old for the LoRA.")
    also = "A size that is written into the code holds for one size of input or batch only."
    if -1 not in sizes and fixed > 0 and count > 0:
        fits = [
            f"{size:,} were {count * size // fixed:,}" for size in dict.fromkeys(sizes) if count * size % fixed == 0
        ]
        if fits:
            evidence += f" It would fit if {', or if '.join(fits)}."
        also += " If the tensor is a weight or a LoRA's update, it was made for another model, or is packed or sharded."
        if len(sizes) == 4 and fixed % count == 0:
            also += " In attention, fewer key/value heads than the code knows of give this: upgrade the library."
    return _cause("sizes do not multiply out", evidence, "Take the sizes from the tensor's own shape.", also)


def _batch(fields: Fields) -> Cause:
    scores, labels = _numbers(fields, "ab")
    evidence = f"The loss got {plural(scores, 'row')} of scores and {plural(labels, 'label')}."
    advice = "Look for a view(-1, n) that changes the batch size, and flatten scores and labels alike."
    return _cause("batch sizes differ", evidence, advice)


def _target(fields: Fields) -> Cause:
    labels, scores = (shape_text(as_shape(fields[key])) for key in ("first", "second"))
    advice = "Give both one shape. If the last axes differ, the head has another number of outputs than the labels."
    return _cause("labels and outputs differ", f"The loss got labels of {labels} and outputs of {scores}.", advice)


def _keras_labels(fields: Fields) -> Cause:
    evidence = f"The labels are {fields['a']} wide, and the model's outputs {fields['b']}."
    advice = "Give the last layer one unit a class. Labels that are integers need sparse_categorical_crossentropy."
    return Cause("labels and outputs differ", "fix_config", evidence, advice)


def _label(fields: Fields) -> Cause:
    evidence = "A label is outside the model's classes."
    if fields:
        evidence = f"The label {fields['a']} is outside the model's classes."
    advice = "Labels run from 0 to one less than the head's outputs. Renumber them, or build a larger head."
    return _cause("label past the classes", evidence, advice)


def _index(fields: Fields) -> Cause:
    evidence = "An index is outside its table, most often an embedding."
    if fields:
        index, size = _numbers(fields, "ab")
        evidence = f"Index {index:,} was asked of an axis of {size:,}."
    advice = "Use the model's own tokenizer, and resize the embedding after adding tokens."
    also = "The sequence may be longer than the position table. The largest id and the input's length settle it."
    return _cause("index past the table", evidence, advice, also)


def _axes(fields: Fields) -> Cause:
    evidence = f"A layer got {shape_text(as_shape(fields['second']))}, which has the wrong number of axes."
    return _cause("wrong number of axes", evidence, "Add the batch or channel axis with unsqueeze(), or drop one.")


def _two(fields: Fields) -> tuple[str, str]:
    return fields["one"], (fields.get("other") or fields["last_word"]).rstrip(".")


def _devices(fields: Fields) -> Cause:
    evidence = "A tensor on {} met one on {}.".format(*_two(fields)) if "one" in fields else "Two devices met."
    also = "A tensor that is a plain attribute, or a layer in a plain list, does not move with model.to()."
    return _cause("devices differ", evidence, "Move the model and every input with .to(device).", also)


def _dtypes(fields: Fields) -> Cause:
    one, other = _two(fields)
    advice = "Cast the input to the weights' dtype with .to(dtype), or load all parts in one dtype."
    also = ""
    if "double" in f"{one}{other}".lower():
        also = "float64 usually comes from NumPy: use x.float()."
    elif "long" in f"{one}{other}".lower():
        advice = "Ids and class labels must be integers (.long()), and a layer's other inputs floats (.float())."
    return _cause("dtypes differ", f"A tensor of {one} met one of {other}.", advice, also)


def _device_of(tensor_type: str) -> str:
    if "cuda" in tensor_type.lower():
        return "cuda"
    return "mps" if "MPS" in tensor_type else "cpu"


def _tensor_types(fields: Fields) -> Cause:
    """torch.cuda.HalfTensor names a device and a dtype at once."""
    one, other = map(_device_of, _two(fields))
    return _dtypes(fields) if one == other else _devices({"one": one, "other": other})


_WORDINGS: dict[Callable[[Fields], Cause], list[str]] = {
    _product: [
        "mat1 and mat2 shapes cannot be multiplied (<a>x<b> and <c>x<d>)",
        "input and weight.T shapes cannot be multiplied (<a>x<b> and <c>x<d>)",
        "size mismatch, m1: [<a> x <b>], m2: [<c> x <d>]",
        "shapes <first> and <second> not aligned",
        "Matrix size-incompatible: In[0]: <first>, In[1]: <second>",
        "Last dimension of first input with shape <first> must match second to last dimension of second input with "
        "shape <second>",
    ],
    _batched_product: ["two dimensions of batch2 tensor to be: <first> but got: <second>"],
    _channels: [
        "expected input<second> to have <a> channels, but got <b> channels",
    ],
    _norm_channels: ["running_mean should contain <a> elements not <last_number>"],
    _norm: [
        "Given normalized_shape=<first>, expected input with shape …, but got input of size<second>",
        "number of channels in input, but got weight of shape <first> and input of shape <second>",
    ],
    _features: [
        "must be equal to input_size. Expected <a>, got <last_number>",
        "of input shape to have value <a>…but received input with shape <second>",
        "was expecting embedding dimension of <a>, but got <last_number>",
    ],
    _broadcast: [
        "The size of tensor a (<a>) must match the size of tensor b (<b>) at non-singleton dimension <last_number>",
        "The expanded size of the tensor (<a>) must match the existing size (<b>) at non-singleton dimension <c>.",
        "output with shape <first> doesn't match the broadcast shape <second>",
        "could not be broadcast together with shapes <first> <second>",
        "could not broadcast input array from shape <first> into shape <second>",
        "ncompatible shapes for broadcasting: <first>, <second>",
        "ncompatible shapes for broadcasting: shapes=[<first>, <second>",
        "Shapes <first> and <second> cannot be broadcast",
        "value tensor of shape <first> cannot be broadcast to indexing result of shape <second>",
        "Incompatible shapes: <first> vs. <second>",
        "Dimensions must be equal, but are … with input shapes: <first>, <second>",
    ],
    _join: [
        "Sizes of tensors must match except in dimension <c>. Expected size <a> but got size <b> for",
        "Sizes of tensors must match except in dimension <c>. Got <a> and <last_number>",
        "stack expects each tensor to be equal size, but got <first> at entry <a> and <second>",
    ],
    _reshape: [
        "diffusion_model.<name> shape '<sizes>' is invalid for input of size <last_number>",
        "shape '<sizes>' is invalid for input of size <last_number>",
        "annot reshape array of size <a> into shape <first>",
        "annot reshape array of shape <second> (size <b>) into shape <first>",
    ],
    _batch: ["Expected input batch_size (<a>) to match target batch_size (<b>)", "(got input: [<a>], target: [<b>])"],
    _target: [
        "Target size (<first>) must be the same as input size (<second>)",
        "Using a target size (<first>) that is different to the input size (<second>)",
    ],
    _keras_labels: ["Shapes (None, <a>) and (None, <b>) are incompatible"],
    _label: [
        *("Target <a> is out of bounds", "Received a label value of <a> which is outside the valid range"),
        *("t >= 0 && t < n_classes", "cur_target >= 0 && cur_target < n_classes"),
    ],
    _index: [
        "index <a> is out of bounds for dimension <c> with size <last_number>",
        "] = <a> is not in [0, <b>)",
        "index out of range in self",
        "srcIndex < srcSelectDimSize",
    ],
    _axes: [
        "(batched) input to <one>, but got input of size: <second>",
        "-dimensional input for <a>-dimensional weight <first>, but got <b>-dimensional input of size <second>",
    ],
    _devices: [
        "but found at least two devices, <one> and <other>!",
        "Expected all tensors to be on the same device, but got … is on <one>, different from other tensors on "
        "<last_word>",
        "Tensor on device <one> is not on the expected device <other>!",
        "Placeholder storage has not been allocated on MPS device",
    ],
    _tensor_types: [
        "Input type (<one>) and weight type (<other>) should be the same",
        "Input type (<one>) and bias type (<other>) should be the same",
    ],
    _dtypes: [
        "must have the same dtype, but got <one> and <last_word>",
        "to have the same dtype, but got: <one> != <last_word>",
        "expected scalar type <one> but found <last_word>",
        "Found dtype <one> but expected <last_word>",
        "Unexpected input data type. Actual: (tensor(<one>)) , expected: (tensor(<other>))",
        "xpected object of scalar type <one> but got scalar type <last_word>",
        "to have one of the following scalar types: <one>, Int; but got <last_word>",
    ],
}


def forward_causes(paste: Paste) -> Iterator[Cause]:
    """One cause of each kind, from the last place where the text has it."""
    yield from input_causes(paste)
    yield from causes_in(paste, OPERATIONS)
    for explain, templates in _WORDINGS.items():
        for template in templates:
            if found := list(matches(template, paste)):
                yield explain(found[-1])
                break
