"""Meta's Llama releases: consolidated.00.pth, consolidated.01.pth and so on, beside a params.json."""

from functools import partial

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import FormatError
from workbench.core.folders import Folder
from workbench.core.listing import Listing
from workbench.core.text import plural
from workbench.formats.lone_rank import META_FILE, meta_params, meta_shapes
from workbench.formats.ranks.agreement import with_copies
from workbench.formats.ranks.files import RankFiles, checked_count, has_joined_weights
from workbench.formats.ranks.slices import NO_AXES, Axes, join_slices
from workbench.models.parallel import meta_cut, meta_rank_count


def recognise_folder(folder: Folder) -> bool:
    entries = folder.entries()
    numbers = [int(found["rank"]) for found in map(META_FILE.fullmatch, entries) if found]
    return any(numbers) and not has_joined_weights(entries)  # rank 0 alone is most often a whole model


def read_folder(folder: Folder, axes: Axes = NO_AXES) -> Checkpoint:
    present = {int(found["rank"]): found for found in map(META_FILE.fullmatch, folder.entries()) if found}
    files, params, suffix = RankFiles(folder), meta_params(folder), present[max(present)]["suffix"]
    first = files.first([found.string for found in present.values()])
    count = meta_rank_count(meta_shapes(first.listing), params) or max(present) + 1
    if max(present) >= count:
        raise FormatError(
            f"The shapes in {folder.name} are those of a model in {plural(count, 'slice')}, but there is also a "
            f"{present[max(present)].string}. Keep only the files of one model in the folder, with its params.json."
        )
    ranks = files.read([f"consolidated.{rank:02}{suffix}" for rank in range(checked_count(count, folder))])
    arrays, copies = join_slices(ranks, partial(meta_cut, params=params, ranks=count), axes)
    listing = Listing.of(arrays, f"consolidated.*{suffix}")
    return with_copies(Checkpoint(listing, "meta ranks", first.metadata, findings=files.findings()), copies)
