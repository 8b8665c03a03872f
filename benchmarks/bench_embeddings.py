"""Neighbours in a table the size of Gemma's."""

import json

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import workbench as wb
from benchmarks.harness import Case
from benchmarks.inputs import TOKEN_TABLE, random_values
from benchmarks.targets import bounded_memory, faster
from benchmarks.tuned_torch import CHUNK

QUERY, NEIGHBOURS = 1000, 10
ROWS_AT_ONCE = 1024  # of torch's product of a table with itself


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


def torch_neighbours(path, query):
    with safe_open(path, "pt") as file:
        table = file.get_tensor(TOKEN_TABLE)
    wanted, scores = table[query].float(), []
    buffer = torch.empty(CHUNK // table.shape[1], table.shape[1])
    for chunk in table.split(len(buffer)):
        rows = buffer[: len(chunk)].copy_(chunk)
        scores.append((rows @ wanted) / torch.linalg.vector_norm(rows, dim=1))
    return torch.cat(scores).topk(NEIGHBOURS + 1).indices[1:].tolist()  # the best is the query itself


def same_ids(ours, theirs):
    assert ours["id"].tolist() == theirs


def time_by_id(inputs):
    path = inputs.token_table()
    return Case(
        "First neighbour query, 262,144 x 1536 bfloat16",
        ours=lambda: wb.open(path).embeddings().neighbors(QUERY),
        peer=lambda: torch_neighbours(path, QUERY),
        peer_name="tuned torch",
        agree=same_ids,
        targets=[faster(2), bounded_memory],
        reads=[path],
    )


def time_by_text(inputs):
    path = inputs.token_table()
    tokenizer = inputs.made("tokenizer.json", lambda path: write_tokenizer(path, inputs.scaled(262_144)))
    return Case(
        "First neighbour query by text, with its tokenizer.json",
        ours=lambda: wb.open(path).embeddings(tokenizer=tokenizer).neighbors(" t"),
        peer=lambda: torch_neighbours(path, Tokenizer.from_file(str(tokenizer)).token_to_id("Ġt")),
        peer_name="tokenizers, tuned torch",
        agree=same_ids,
        targets=[faster(2)],
        reads=[path],
    )


def torch_neighbours_of_each(path):
    with safe_open(path, "pt") as file:
        table = torch.nn.functional.normalize(file.get_tensor(TOKEN_TABLE).float())
    buffer, found = torch.empty(ROWS_AT_ONCE, len(table)), []
    for start in range(0, len(table), ROWS_AT_ONCE):
        rows = table[start : start + ROWS_AT_ONCE]
        scores = torch.mm(rows, table.T, out=buffer[: len(rows)])
        scores.diagonal(start).fill_(-2)
        found.append(scores.topk(NEIGHBOURS, sorted=False).indices)
    return torch.cat(found)


def torch_overlap(first, second):
    here, there = torch_neighbours_of_each(first), torch_neighbours_of_each(second)
    return (here[:, :, None] == there[:, None, :]).sum((1, 2)).numpy() / NEIGHBOURS


def nearly_same_overlap(ours, theirs):
    """In float32, torch can swap a tenth and an eleventh neighbour."""
    assert np.isclose(ours.sort_values("id")["overlap"], theirs).mean() > 0.999


def time_compare(inputs):
    shape = inputs.scaled(16_384), 768

    def write(path, noise):
        values = random_values(shape, "float32") + noise * random_values(shape, "float32", seed=1)
        save_file({TOKEN_TABLE: values}, path)

    first = inputs.made("compared-first.safetensors", lambda path: write(path, 0))
    second = inputs.made("compared-second.safetensors", lambda path: write(path, 0.3))
    return Case(
        "Rank tokens by their neighbours, 2 x 16,384 x 768 float32",
        ours=lambda: wb.open(first).embeddings().compare(second),
        peer=lambda: torch_overlap(first, second),
        peer_name="torch, chunked `mm` and `topk`",
        agree=nearly_same_overlap,
        targets=[faster(2), bounded_memory],
        reads=[first, second],
    )
