"""A t-SNE map of a real token table. The peer takes minutes a run on all of it, so this is its first tenth."""

import numpy as np
from safetensors import safe_open
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors

import workbench as wb
from benchmarks.harness import Case
from benchmarks.inputs import TOKEN_TABLE
from benchmarks.targets import faster


def read_rows(folder, count):
    with safe_open(folder / "model.safetensors", "np") as file:
        return file.get_tensor(TOKEN_TABLE)[:count].astype(np.float32)


def ten_nearest(points, metric):
    return NearestNeighbors(n_neighbors=10, metric=metric).fit(points).kneighbors(return_distance=False)


def time_tsne(inputs):
    folder, count = inputs.smollm2(), inputs.scaled(5_000)

    def keeps_as_many_neighbours(ours, theirs):
        true = ten_nearest(read_rows(folder, count), "cosine")
        maps = ours[["tsne1", "tsne2"]].to_numpy(), theirs
        kept = [(ten_nearest(points, "euclidean")[:, :, None] == true[:, None]).sum() for points in maps]
        assert kept[0] >= kept[1], kept

    return Case(
        "t-SNE of 5,000 of SmolLM2's tokens",
        ours=lambda: wb.open(folder).embeddings().project(slice(count), method="tsne"),
        peer=lambda: TSNE(random_state=0).fit_transform(PCA(50).fit_transform(read_rows(folder, count))),
        peer_name="scikit-learn's PCA to 50, then its TSNE",
        agree=keeps_as_many_neighbours,
        targets=[faster(2)],
    )
