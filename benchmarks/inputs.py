"""Input files, made once with other people's writers and kept between runs."""

import shutil
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file


class Inputs:
    """`scale` shrinks every input, for a quick run or for the small end of a comparison."""

    def __init__(self, folder: Path, scale: float) -> None:
        self.folder, self.scale = folder / f"scale-{scale:g}", scale
        self.folder.mkdir(parents=True, exist_ok=True)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def made(self, name: str, write: Callable[[Path], object]) -> Path:
        """The file or folder called `name`, which `write` makes the first time."""
        path, done = self.folder / name, self.folder / f".{name}.done"
        if not done.exists():
            write(path)
            done.touch()
        return path

    def scratch(self) -> Path:
        """An empty folder for output."""
        shutil.rmtree(self.folder / "scratch", ignore_errors=True)
        (self.folder / "scratch").mkdir()
        return self.folder / "scratch"

    def weights(self, dtype: str, seed: int = 0) -> dict[str, np.ndarray]:
        """1 GB of matrices and norm vectors, named like a Llama's."""
        kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
        rng, arrays = np.random.default_rng(seed), {}
        rows = self.scaled(10**9 // kind.itemsize // 32 // 2048)
        spread = 0.02 if kind.itemsize > 1 else 20
        for layer in range(16):
            for module in ("self_attn.o_proj", "mlp.up_proj"):
                values = rng.standard_normal((rows, 2048), np.float32) * spread
                arrays[f"model.layers.{layer}.{module}.weight"] = values.astype(kind)
            arrays[f"model.layers.{layer}.input_layernorm.weight"] = rng.normal(1, 0.1, 2048).astype(kind)
        return arrays

    def gigabyte(self, dtype: str, seed: int = 0) -> Path:
        return self.made(f"{dtype}-{seed}.safetensors", lambda path: save_file(self.weights(dtype, seed), path))

    def expert_names(self) -> list[str]:
        """90,000 names like those of a mixture of experts."""
        return [
            f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj.{leaf}"
            for layer in range(60)
            for expert in range(self.scaled(250))
            for projection in ("gate", "up", "down")
            for leaf in ("weight", "bias")
        ]

    def many(self, seed: int = 0) -> Path:
        """90,000 tiny bfloat16 tensors."""

        def write(path: Path) -> None:
            names = self.expert_names()
            values = np.random.default_rng(seed).standard_normal((len(names), 16, 8)).astype(ml_dtypes.bfloat16)
            save_file({n: v if n.endswith("weight") else v[0] for n, v in zip(names, values, strict=True)}, path)

        return self.made(f"many-{seed}.safetensors", write)
