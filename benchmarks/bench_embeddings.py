"""Neighbours, the row table, tokenizers and the explorer, on a table the size of Gemma's."""

import json

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import workbench as wb
from benchmarks.harness import Case

NAME, WIDTH, QUERY, K = "model.embed_tokens.weight", 1536, 1000, 10
WIDE = 8960


def write_table(path, rows):
    rng, table = np.random.default_rng(0), np.empty((rows, WIDTH), ml_dtypes.bfloat16)
    for block in np.array_split(table, 64):
        block[...] = rng.standard_normal(block.shape, np.float32) * 0.02
    save_file({NAME: table}, path)


def write_wide_table(path, rows):
    """The shape of Gemma 4's per-layer table. Each block of rows is the first one, rotated."""
    block = (np.random.default_rng(0).standard_normal((1024, WIDE), np.float32) * 0.02).astype(np.float16)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": (rows, WIDE)})
        for start in range(0, rows, len(block)):
            file.write(np.roll(block[: rows - start], start // len(block), axis=1))


def write_tokenizer(path, count):
    """A byte-level BPE in which each longer token is one merge."""
    letters, pieces, merges = "Ġetaoinshrdlucmfwyp", pre_tokenizers.ByteLevel.alphabet(), []
    stems = list(letters)
    for stem in stems:
        if len(pieces) >= count:
            break
        merges += [(stem, letter) for letter in letters[1:]]
        stems += [stem + letter for letter in letters[1:]]
        pieces += stems[1 - len(letters) :]
    tokenizer = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces[:count])}, merges[: count - 256]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    path.write_text(json.dumps(json.loads(tokenizer.to_str()), indent=2), encoding="utf-8")


def torch_chunks(table):
    buffer = torch.empty(1_000_000 // table.shape[1], table.shape[1])
    return (buffer[: len(chunk)].copy_(chunk) for chunk in table.split(len(buffer)))


def torch_search(table, query):
    wanted = table[query].float()
    scores = torch.cat([(rows @ wanted) / torch.linalg.vector_norm(rows, dim=1) for rows in torch_chunks(table)])
    return scores.topk(K + 1).indices[1:].tolist()


def tuned_torch_neighbours(path, query=QUERY):
    with safe_open(path, "pt") as file:
        return torch_search(file.get_tensor(NAME), query)


def normalised_copy(path):
    with safe_open(path, "pt") as file:
        table = file.get_tensor(NAME).float()
    return table.div_(table.norm(dim=1, keepdim=True)).numpy()


def numpy_neighbours(units, queries):
    found = []
    for scores in units[queries] @ units.T if len(queries) > 1 else [units @ units[queries[0]]]:
        best = np.argpartition(-scores, K + 1)[: K + 1]
        found += best[np.argsort(-scores[best])][1:].tolist()
    return found


def torch_row_table(path):
    """Norms and duplicates only, which is less than our table holds."""
    with safe_open(path, "pt") as file:
        table = file.get_tensor(NAME)
        norms = torch.cat([torch.linalg.vector_norm(rows, dim=1) for rows in torch_chunks(table)])
        np.unique(table.view(torch.int16).numpy().view(f"V{2 * WIDTH}"), return_counts=True)
        return norms.numpy()


def same_ids(ours, theirs):
    assert ours["id"].tolist() == theirs


def cases(inputs):
    rows = inputs.scaled(262_144)
    path = inputs.made("embeddings.safetensors", lambda path: write_table(path, rows))
    words = inputs.made("embeddings-tokenizer.json", lambda path: write_tokenizer(path, rows))
    yield Case(
        "Neighbours, 262,144 x 1536 bfloat16, first query",
        lambda: wb.open(path).embeddings().neighbors(QUERY),
        lambda: tuned_torch_neighbours(path),
        "tuned torch",
        same_ids,
        [path],
        target=2,
    )
    yield Case(
        "Neighbours, first query by text, with its tokenizer.json",
        lambda: wb.open(path).embeddings(tokenizer=words).neighbors(" the"),
        lambda: tuned_torch_neighbours(path, Tokenizer.from_file(str(words)).token_to_id("Ġthe")),
        "tokenizers, tuned torch",
        same_ids,
        [path],
        target=2,
    )
    emb, units = wb.open(path).embeddings(tokenizer=words), []

    def with_copy(name, emb, queries, target):
        def make_copy():
            units[:] = units or [normalised_copy(path)]

        ours, peer = lambda: emb.neighbors(queries), lambda: numpy_neighbours(units[0], queries)
        return Case(name, ours, peer, "NumPy on a float32 copy", same_ids, [path], target, before=make_copy)

    yield with_copy("Neighbours, later queries", emb, [QUERY + 1], 1)
    yield with_copy("Neighbours, 32 queries at once", emb, list(range(32)), None)
    in_memory = wb.open(path).copy().embeddings()
    yield with_copy("Neighbours, later queries, on store.copy() in bfloat16", in_memory, [QUERY + 1], 1)
    del in_memory
    units.clear()

    yield Case(
        "Embedding table: norms and flags",
        lambda: wb.open(path).embeddings().table,
        lambda: torch_row_table(path),
        "torch and np.unique",
        lambda ours, theirs: np.testing.assert_allclose(ours["norm"], theirs, rtol=1e-5),
        [path],
        target=2,
    )

    def wide():
        return inputs.made("embeddings-wide.npy", lambda path: write_wide_table(path, rows))

    yield Case(
        "Wide table: neighbours, 262,144 x 8960 float16 (4.7 GB)",
        lambda: wb.open(wide()).embeddings().neighbors(QUERY),
        lambda: torch_search(torch.from_numpy(np.load(wide(), "c")), QUERY),
        "tuned torch",
        same_ids,
        target=2,
        before=wide,
    )
    explorer, ids = [], iter(range(rows))

    def make_explorer():
        explorer[:] = explorer or [emb.explore()]

    yield Case("Embedding explorer: search", lambda: explorer[0].find("tea"), limit_ms=100, before=make_explorer)
    yield Case(
        "Embedding explorer: choose a token", lambda: explorer[0].select(next(ids)), reads=[path], before=make_explorer
    )
