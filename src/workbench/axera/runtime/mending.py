"""Writing the files that a runtime folder lacks, and touching no other."""

import os
from collections.abc import Callable
from functools import partial

from workbench.axera import settings
from workbench.axera.layer_files import LAYER_FILE
from workbench.axera.layout import EMBEDDINGS_BIN, SIDE_FILES, Layout
from workbench.axera.runtime.check import shape_of
from workbench.axera.runtime.files import (
    CONFIG,
    ROWS_DIGEST_KEY,
    SAMPLING,
    SOURCE_COPY,
    Contents,
    model_name,
    require_model,
    write_files,
)
from workbench.axera.runtime.survey import EMBEDDINGS, Survey
from workbench.axera.tokenizer_check import DIGEST_KEY
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, NotFoundError
from workbench.core.scan import ExecutorLike
from workbench.saving.side_files import own_files
from workbench.storage.local import LocalFolder

_USUAL_CHUNK = 128


def mend(survey: Survey, checkpoint: Checkpoint, executor: ExecutorLike) -> list[str]:
    layout = survey.layout
    if not isinstance(layout.folder, LocalFolder):
        raise ArgumentError(f"{layout.folder.name} is on a server. Download the folder, and mend that.")
    require_model(checkpoint)
    layer = LAYER_FILE.fullmatch(next(iter(layout.layer_names.values()), ""))
    chunk = int(layer["chunk"]) if layer and layer["chunk"] else _USUAL_CHUNK
    contents = Contents(checkpoint, model_name(checkpoint), chunk, None)
    _require_same_model(survey, contents, checkpoint.title)
    if layer:  # a new config must name the files that are there
        contents.config["template_filename_axmodel"] = layout.template
        if _is_found(layout.post):
            contents.config["filename_post_axmodel"] = layout.post().name

    tables = {}
    if not _is_found(layout.embeddings_file):
        tables[_stated_name(layout, "filename_tokens_embed", EMBEDDINGS_BIN)] = contents.tables[EMBEDDINGS_BIN]
    for key, usual in SIDE_FILES.values():
        if usual in contents.tables and not _is_found(partial(layout.first, [layout.config.get(key), usual], "", "")):
            tables[_stated_name(layout, key, usual)] = contents.tables[usual]
    if tables and layout.config.get(ROWS_DIGEST_KEY) not in (None, contents.config[ROWS_DIGEST_KEY]):
        raise ArgumentError(
            f"{checkpoint.title} has other embeddings than {layout.folder.name} was prepared with. Give the very "
            "checkpoint that the folder was compiled from, not its base or a fine-tune of it."
        )

    places, tokenizer_folder = layout.places, layout.tokenizer_folder()
    if tokenizer_folder and os.path.basename(tokenizer_folder.name) != SOURCE_COPY:  # that one is meant to be deleted
        places.append(tokenizer_folder)
    texts = {name: text for name, text in contents.texts().items() if not any(place.find(name) for place in places)}
    if layout.config.get("post_config_path") not in (None, SAMPLING):
        texts.pop(SAMPLING, None)
    if layout.config_given:  # the user keeps the config elsewhere
        texts.pop(CONFIG, None)
    if tables or texts:
        write_files(layout.folder.path, tables, texts, own_files(checkpoint), executor=executor)
    return [*tables, *texts]


def _is_found(find: Callable[[], object]) -> bool:
    try:
        find()
    except NotFoundError:
        return False
    return True


def _stated_name(layout: Layout, key: str, usual: str) -> str:
    """The config's name for a file, which is the one that AXERA's runtime looks for, if it is of the same format."""
    stated = str(layout.config.get(key) or "")
    is_same_format = stated.rpartition(".")[2] == usual.rpartition(".")[2]
    return layout.folder.inside(stated) if is_same_format else usual


def _require_same_model(survey: Survey, contents: Contents, title: str) -> None:
    vocabularies = [survey.stated(*settings.VOCABULARY_KEYS)]
    widths = [survey.stated(*settings.HIDDEN_KEYS)]
    if (table := survey.tables.get(EMBEDDINGS)) is not None:
        vocabularies.append(table.shape[0])
        widths.append(table.shape[1])
    if survey.post:
        vocabularies += shape_of(survey.post, "output")[-1:]
        widths += shape_of(survey.post, "input")[-1:]
    stated = survey.attempt("config", lambda: survey.layout.stated_layers)
    in_folder = {
        "tokens_embed_num": vocabularies,
        "tokens_embed_size": widths,
        "axmodel_num": [stated.layers if stated else None],
        DIGEST_KEY: [survey.config.get(DIGEST_KEY)],
    }
    for key, values in in_folder.items():
        own = contents.config.get(key)
        if own and (others := [value for value in values if value and value != own]):
            raise ArgumentError(
                f"{title} is not the model in {survey.layout.folder.name}: its {key} is {own}, and the folder's is "
                f"{others[0]}. Give the model that the folder was compiled from."
            )
