"""The shards that a `.weights.json` lists, as one checkpoint."""

from collections import Counter

from workbench.core import limits
from workbench.core.checkpoint import Checkpoint, Gap
from workbench.core.errors import FormatError, LimitError, NotFoundError
from workbench.core.folders import Folder, read_json
from workbench.core.text import some
from workbench.formats import unknown
from workbench.formats.hdf5 import keras_index, reader
from workbench.storage.files import File

recognise = keras_index.is_index


def read(file: File) -> Checkpoint:
    if file.folder is None:
        raise NotFoundError(f"The shards beside {file.source.name} cannot be reached. Open their folder.")
    groups, parts, gaps = _groups_by_shard(file, file.folder), [], []
    for name, held in groups.items():
        try:
            if not reader.recognise(shard := File.inside(file.folder, name)):
                raise FormatError(unknown.explain(shard))
            parts.append(reader.list_file(shard))
        except LimitError:
            raise
        except (NotFoundError, FormatError) as error:
            gaps.append(Gap("error", name, f"{error} Lost: variables of {some(held)}."))
    if not parts:
        raise FormatError(f"None of the shards of {file.source.name} can be opened. {gaps[0].message}")
    copies = Counter(path for part in parts for path in part.arrays)
    found = {path.rpartition("/")[0] for path in copies}
    lacking = dict.fromkeys(group for held in groups.values() for group in held if group.strip("/") not in found)
    if lacking and not gaps:
        message = f"No shard holds {some(lacking)}. The index and its shards may come from different saves."
        gaps.append(Gap("error", file.name, message))
    if repeated := [path for path, count in copies.items() if count > 1]:
        message = (
            f"More than one shard holds {some(repeated)}, so they come from different saves. The last copy is listed. "
            "Download or save them all again."
        )
        gaps.append(Gap("error", file.name, message))
    return reader.checkpoint_of(parts, gaps=gaps)


def _groups_by_shard(file: File, folder: Folder) -> dict[str, list[str]]:
    """The index gives each group of variables one file's name, or a list of them."""
    weight_map, groups = read_json(file.source).get("weight_map"), dict[str, list[str]]()
    for group, stated in weight_map.items() if isinstance(weight_map, dict) else ():
        for name in stated if isinstance(stated, list) else [stated]:
            if not isinstance(name, str):
                raise FormatError(f"{file.source.name} gives {name!r:.100} for a shard's name. Save the model again.")
            groups.setdefault(folder.inside(name), []).append(group)
    if not groups:
        raise FormatError(f'{file.source.name} is no index of Keras: it needs a "weight_map" from layers to files.')
    limits.enforce(len(groups), limits.SHARDS, "shards", file.source.name)
    return dict(sorted(groups.items()))
