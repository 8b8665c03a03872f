"""Sizes that often meet, and why they do."""

from math import gcd, isqrt

from workbench.core.tiles import Shape

_USUAL_CONTEXTS = {77, 448, 512, 514, 1024, 2048, 4096, 8192}
_IMAGE_CHANNELS = {1, 3, 4}
_FEWEST_FLATTENED = 256
_MEL_BINS = (80, 128)
_KNOWN_CHANNELS = {
    (4, 9): "An inpainting UNet takes 9 (4 latent, 4 of the masked image and 1 of the mask), and an ordinary one 4.",
    (4, 8): "A UNet that also takes an image's latents, as InstructPix2Pix does, has 8, and an ordinary one 4.",
    (4, 16): "The latents of Flux and SD3 have 16 channels, and those of Stable Diffusion 1, 2 and XL have 4.",
    (1, 3): "A grey image has 1 channel, and a colour image 3.",
    (3, 4): "An RGB image has 3 channels. One with alpha has 4, and so has a latent of Stable Diffusion.",
}
_WHISPER = (
    "Whisper large-v3 reads 128 mel bins, and the earlier Whispers 80, so the features may be made for another model: "
    "take n_mels, or feature_size in preprocessor_config.json, from this one."
)


def known_channels(a: int, b: int, axes: int = 4) -> str:
    """Why these two counts of channels often meet, in a tensor with so many axes. Empty if they do not."""
    counts = min(a, b), max(a, b)
    if counts == _MEL_BINS and axes <= 3:
        return _WHISPER
    return _KNOWN_CHANNELS.get(counts, "")


def _grid_side(size: int, class_tokens: int) -> int:
    side = isqrt(max(size - class_tokens, 0))
    return side if side > 3 and side * side == size - class_tokens else 0


def patch_grids(a: int, b: int, class_tokens: int) -> tuple[int, int] | None:
    """The patches a side, if both sizes are a square grid and that many more tokens."""
    sides = _grid_side(a, class_tokens), _grid_side(b, class_tokens)
    return sides if all(sides) else None


def why_flattened_sizes_differ(taken: int, given: int) -> str:
    """A flattened image has channels × side² values, so two sizes of image are in the ratio of two squares."""
    if min(taken, given) < _FEWEST_FLATTENED:
        return ""
    parts = [size // gcd(taken, given) for size in (taken, given)]
    if any(isqrt(part) ** 2 != part for part in parts):
        return ""
    return (
        f"They are as {isqrt(parts[0])}² to {isqrt(parts[1])}², as after a flatten when the image is not of the size "
        "that the model was built for. If so, resize the image."
    )


def why_sizes_differ(a: int, b: int) -> str:
    """For two activations that meet."""
    small, large = sorted((a, b))
    for extra in 1, 0:
        if sides := patch_grids(a, b, extra):
            return (
                f"They fit grids of {sides[0]} and {sides[1]} patches a side, so the image's "
                "size may not be the one that the position table was made for."
            )
    if small in _USUAL_CONTEXTS and large % small:
        return f"{small:,} is a usual length of a position table, so the input may be too long: truncate it."
    if large - small == 1 and small > 4:
        return "They differ by 1, as when an odd size is halved and doubled again, or a token is added on one side."
    if known := known_channels(a, b):
        return f"If they are channels: {known}"
    if small >= 256 and large // small in (2, 4, 8) and large % small == 0:
        return (
            f"{large:,} = {large // small} × {small:,}. If weights were being copied, one is a tensor-parallel rank's "
            "share, or is packed. Otherwise two parts were made for different widths or lengths."
        )
    return "Usual reasons: a mask or labels of another length, a smaller last batch, or parts of different widths."


def _size_fits(taken: int, given: int) -> bool:
    return taken == given or -1 in (taken, given)


def _fits(taken: Shape, given: Shape) -> bool:
    return len(taken) == len(given) and all(map(_size_fits, taken, given))


def why_input_differs(taken: Shape, given: Shape) -> str:
    """What to change in an input, where the two shapes show it. An open size is -1."""
    if len(taken) == len(given) + 1:
        if _fits(taken[1:], given) or (_fits(taken[2:], given[1:]) and given[:1] == (-1,)):
            return "The input lacks the batch axis: give it x[None], or batch the data set."
        if _fits(taken[:-1], given):
            return "The input lacks the last axis, as a grey image or a series of one feature does."
    if len(taken) != len(given):
        return "The numbers of axes differ."
    differing = [axis for axis in range(len(taken)) if not _size_fits(taken[axis], given[axis])]
    taken_sizes, given_sizes = [taken[axis] for axis in differing], [given[axis] for axis in differing]
    if len(differing) > 1 and sorted(taken_sizes) == sorted(given_sizes):
        if _IMAGE_CHANNELS & set(taken_sizes):
            return "One has the channels first, and the other last: move that axis."
        return "The sizes are the same in another order, as when width and height are swapped."
    if len(differing) == 1:
        return known_channels(taken_sizes[0], given_sizes[0], len(taken))
    if len(differing) == 2 and len(taken) > 2:
        height_axis, width_axis = differing
        height, width = taken_sizes
        if width_axis == height_axis + 1 and min(height, width) > max(_IMAGE_CHANNELS):
            return f"If it is an image, resize it to {height} × {width}."
    return ""
