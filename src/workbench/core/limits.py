"""Limits on input, each set above what real checkpoints reach."""

from workbench.core.errors import LimitError

HEADER_BYTES = 512 << 20  # a sound safetensors file with a 132 MB header exists
PICKLE_BYTES = 512 << 20
SIDE_FILE_BYTES = 512 << 20  # a config, shard index or tokenizer
KERAS_CONFIG_BYTES = 64 << 20  # that of a model with 1,000 layers is about 1 MB
CHUNK_BYTES = 256 << 20  # in one HDF5 chunk, which is decoded whole; h5py chooses 1 MB at most
HDF5_MEMORY = 1 << 30  # for the process in which HDF5's C library runs
HDF5_STALL_SECONDS = 10.0  # for one of its steps, which takes under a millisecond in a sound file
TENSORS = 5_000_000  # the same file has 1.3 million
SHARDS = 100_000
TOKENS = 20_000_000  # ids in one tokenizer; word vectors reach 3 million
HEADER_FIELDS = 8 * TENSORS  # in a header that is walked, as ONNX's and Flax's are
NESTED_NAME = 1 << 12  # characters in the joined keys of a container, which every name inside repeats
BROADCAST_VALUES = 1 << 32  # that a view may show, when its storage holds fewer
RANK = 32
LORA_RANK = 4096  # the largest in use is about 1,024
NESTING = 100
CONFIG_REPEATS = 4096  # layers or experts in a config that is built into a model
ERROR_CHARACTERS = 64 << 20  # in a pasted error; 100,000 size mismatches take 20 million
ERROR_NAMES = 1_000_000  # once the ranges in a load report are unfolded
TRACE_BYTES = 4_000_000_000  # of values that one trace keeps in memory
TABLE_ROWS = TOKENS  # in the statistics along an axis
VALUES = 1 << 56  # in one tensor; its size in bits then fits in an int64
UNPACKED_RATIO, UNPACKED_BYTES = 100, 16 << 20  # weights compress by under 2, and sparse ones by about 10


def most_unpacked(packed: int) -> int:
    """The bytes that an archive of this size may unpack to, where opening it has to work through them."""
    return UNPACKED_BYTES + UNPACKED_RATIO * packed


def enforce(found: int, limit: int, what: str, where: str) -> None:
    """Refuse `found` when it is past `limit`; `what` is a plural such as "tensors"."""
    if found > limit:
        raise LimitError(
            f"{where} has {found:,} {what}, and the limit is {limit:,}. "
            "It is probably damaged; if it is sound, split it into smaller parts."
        )


def enforce_unpacked(unpacked: int, packed: int, where: str) -> None:
    if unpacked > most_unpacked(packed):
        raise LimitError(
            f"{where} has {packed:,} bytes and unpacks to {unpacked:,} or more, far more than weights do. "
            "If you trust it, unpack it and open what it holds."
        )
