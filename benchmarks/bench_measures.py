"""Statistics along an axis and by head, quantiles and spectra."""

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from benchmarks import tuned_torch
from benchmarks.harness import Case
from benchmarks.inputs import TOKEN_TABLE
from benchmarks.targets import bounded_memory, faster

HEADS = 16


def axis_case(inputs, axis, what):
    path = inputs.token_table()
    return Case(
        f"Statistics of each {what}, 262,144 x 1536 bfloat16",
        ours=lambda: wb.open(path)[TOKEN_TABLE].stats(by=axis),
        peer=lambda: tuned_torch.stats_by_axis(load_file(path)[TOKEN_TABLE], axis),
        peer_name="tuned torch",
        agree=tuned_torch.same_measures,
        targets=[faster(2), bounded_memory],
        reads=[path],
    )


def time_by_row(inputs):
    return axis_case(inputs, 0, "row")


def time_by_column(inputs):
    return axis_case(inputs, 1, "column")


def time_by_head(inputs):
    """Output projections, whose heads are bands of columns."""
    path = inputs.gigabyte("bfloat16")

    def with_torch():
        tables = {}
        for name, tensor in tuned_torch.tensors_in(path):
            if "o_proj" in name:
                heads = tuned_torch.stats_by_axis(tensor, 1).groupby(np.arange(2048) // (2048 // HEADS))
                sums = {"min": "min", "max": "max", "mean": "mean", "norm": np.linalg.norm, "zeros": "sum"}
                tables[name, "o"] = heads.agg(sums)
        return pd.concat(tables)

    return Case(
        "Statistics of each head, 500 MB bfloat16",
        ours=lambda: wb.open(path).with_config(num_attention_heads=HEADS).stats(by="head"),
        peer=with_torch,
        peer_name="tuned torch",
        agree=tuned_torch.same_measures,
        targets=[faster(2), bounded_memory],
    )


def time_quantiles(inputs):
    """`torch.quantile` refuses a tensor of this size, and `kthvalue` is many times slower than counting."""
    path, shares = inputs.token_table(), [0.01, 0.5, 0.99]

    def with_torch():
        flat, counts = (
            load_file(path)[TOKEN_TABLE].view(torch.uint16).reshape(-1),
            torch.zeros(65536, dtype=torch.int64),
        )
        buffer = torch.empty(tuned_torch.CHUNK, dtype=torch.int32)
        for chunk in flat.split(tuned_torch.CHUNK):
            counts += torch.bincount(buffer[: len(chunk)].copy_(chunk), minlength=65536)
        values, order = torch.arange(65536).to(torch.uint16).view(torch.bfloat16).float().sort()
        ranks = torch.tensor([int(share * (len(flat) - 1)) for share in shares])
        return values[torch.searchsorted(counts[order].cumsum(0), ranks, right=True)]

    return Case(
        "Three quantiles, 262,144 x 1536 bfloat16",
        ours=lambda: wb.open(path)[TOKEN_TABLE].quantile(shares),
        peer=with_torch,
        peer_name="tuned torch",
        agree=lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=0.01),
        targets=[faster(2), bounded_memory],
        reads=[path],
    )


def projections(inputs):
    def write(path):
        weights = load_file(inputs.smollm2() / "model.safetensors")
        tensors = sorted(item for item in weights.items() if item[0].endswith("_proj.weight"))
        save_file(dict(tensors[: inputs.scaled(len(tensors))]), path)

    return inputs.made("projections.safetensors", write)


def time_spectra(inputs):
    path = projections(inputs)

    def with_torch():
        # Its SVD is quicker on a tall matrix.
        tall = {name: w.T if len(w) < len(w.T) else w for name, w in load_file(path).items()}
        return pd.Series({name: torch.linalg.svdvals(w.float())[0].item() for name, w in tall.items()})

    return Case(
        "Spectra of SmolLM2-135M's 210 projections",
        ours=lambda: wb.open(path).spectra(),
        peer=with_torch,
        peer_name="torch's float32 svdvals",
        agree=lambda ours, theirs: np.testing.assert_allclose(ours["spectral_norm"][theirs.index], theirs, rtol=1e-4),
        targets=[faster(3), bounded_memory],
        reads=[path],
    )


def time_weightwatcher(inputs):
    from weightwatcher import WeightWatcher  # slow to import, and only this job needs it

    path = projections(inputs)
    weights = load_file(path)
    model = torch.nn.Sequential()
    for weight in weights.values():
        model.append(torch.nn.Linear(*weight.shape[::-1], bias=False))
        model[-1].weight.data = weight.float()

    def same_alphas(ours, theirs):
        np.testing.assert_allclose(ours["alpha"][list(weights)], theirs["alpha"], rtol=1e-3)

    return Case(
        "The same, with the model already loaded for the peer",
        ours=lambda: wb.open(path).spectra(),
        peer=lambda: WeightWatcher(model=model).analyze(),
        peer_name="WeightWatcher",
        agree=same_alphas,
        targets=[faster(6)],
    )
