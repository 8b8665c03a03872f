"""Casting, previewing and saving."""

import filecmp
import shutil
from functools import partial
from itertools import product

import gguf
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import workbench as wb
from benchmarks.harness import Case, command, python


def same_tensors(ours, theirs):
    with safe_open(ours, "pt") as a, safe_open(theirs, "pt") as b:
        assert a.keys() == b.keys()
        for name in a.keys()[:: 1 + len(a.keys()) // 100]:
            assert torch.equal(a.get_tensor(name).view(torch.uint8), b.get_tensor(name).view(torch.uint8))


def same_arrays(ours, theirs):
    with np.load(ours) as a, np.load(theirs) as b:
        assert sorted(a) == sorted(b) and all(np.array_equal(a[name], b[name]) for name in a)


def same_blocks(ours, theirs):
    a, b = ({tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    assert a.keys() == b.keys() and all(a[name].tobytes() == b[name].tobytes() for name in a)


def same_bytes(ours, theirs):
    assert filecmp.cmp(ours, theirs, shallow=False)


def torch_rewrite(edit):
    return lambda source, target: save_file({name: edit(w) for name, w in load_file(source).items()}, target)


def gguf_quantise(kind):
    """Matrices in `kind`, and vectors as they are."""

    def write(source, target):
        writer = gguf.GGUFWriter(target, "llama")
        for name, tensor in load_file(source).items():
            if tensor.ndim > 1:
                writer.add_tensor(name, gguf.quants.quantize(tensor.numpy(), kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, tensor.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return write


def numpy_savez(source, target):
    np.savez(target, **{name: tensor.numpy() for name, tensor in load_file(source).items()})


def torch_preview(source):
    rows = {}
    with safe_open(source, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            overflows = zeroed = errors = squares = largest = 0
            for chunk in file.get_tensor(name).reshape(-1).split(1_000_000):
                old, new = chunk.float(), chunk.half().float()
                overflows += new.isinf().sum().item()
                zeroed += (old.count_nonzero() - new.count_nonzero()).item()
                error = new.sub_(old).abs_()
                largest = max(largest, error.max().item())
                errors, squares = errors + error.dot(error).item(), squares + old.dot(old).item()
            rows[name] = overflows, zeroed, largest, (errors / squares) ** 0.5
    return rows


def same_losses(ours, theirs):
    found = ours.table.loc[list(theirs), ["overflows", "zeroed", "max_abs", "rel_l2"]]
    np.testing.assert_allclose(found, list(theirs.values()), rtol=1e-3)


def write_small(path, layers, width):
    """A small model in float32, with ten tensors a layer."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer, part in product(range(layers), ("q", "k", "v", "up", "down")):
        tensors[f"layers.{layer}.{part}.weight"] = torch.randn(width, width, generator=generator)
        tensors[f"layers.{layer}.{part}.bias"] = torch.randn(width, generator=generator)
    save_file(tensors, path)


def cases(inputs):
    def case(name, source, ours, peer, peer_name, agree=same_tensors, suffix=".safetensors", **options):
        """Each side writes a new file. The last run's is deleted beforehand, so that neither pays for that."""
        paths = [inputs.folder / "scratch" / f"{side}{suffix}" for side in ("ours", "peer")]
        unchecked = [True]

        def run(write, path):
            return lambda: (write(source, path), path)[1]

        def check(*written):
            agree(*written)
            unchecked.clear()

        def before():
            if not unchecked:
                inputs.scratch()

        inputs.scratch()
        return Case(
            name, run(ours, paths[0]), run(peer, paths[1]), peer_name, check, [source], before=before, **options
        )

    def saving(edit):
        return lambda source, target: edit(wb.open(source)).save(target)

    half, torch_half = saving(lambda store: store.cast("float16")), torch_rewrite(torch.Tensor.half)
    brain, single = inputs.gigabyte("bfloat16"), inputs.gigabyte("float32")
    yield case("Cast and save, 1 GB bfloat16 to float16", brain, half, torch_half, "torch", target=1.5)
    for dtype in ("bfloat16", "float8_e4m3fn"):
        ours = saving(lambda store, dtype=dtype: store.cast(dtype))
        peer = torch_rewrite(lambda tensor, dtype=dtype: tensor.to(getattr(torch, dtype)))
        yield case(f"Cast and save, 1 GB float32 to {dtype}", single, ours, peer, "torch", target=1.5)
    unchanged = saving(lambda store: store)
    yield case("Save unchanged, 1 GB", brain, unchanged, shutil.copyfile, "a plain copy", same_bytes)
    yield case("Save as .npz, 1 GB", single, unchanged, numpy_savez, "numpy.savez", same_arrays, ".npz")
    yield case("Cast and save, 90,000 tiny tensors", inputs.many(), half, torch_half, "torch", target=1.5)
    for kind in (gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0):
        ours = saving(lambda store, kind=kind: store.cast(kind.name))
        name = f"Quantise and save, 1 GB float32 to {kind.name}"
        yield case(name, single, ours, gguf_quantise(kind), "gguf", same_blocks, ".gguf", target=2)

    for label, layers, width in (("1 MB in 20", 2, 160), ("10 MB in 20", 2, 512), ("10 MB in 300", 30, 128)):
        small = inputs.made(f"small-{layers}-{width}.safetensors", partial(write_small, layers=layers, width=width))
        yield case(f"Cast and save, {label} tensors", small, half, torch_half, "torch")
        yield case(f"Save as .npz, {label} tensors", small, unchanged, numpy_savez, "numpy.savez", same_arrays, ".npz")
        ours, peer = saving(lambda store: store.cast("Q8_0")), gguf_quantise(gguf.GGMLQuantizationType.Q8_0)
        yield case(f"Quantise and save, {label} tensors", small, ours, peer, "gguf", same_blocks, ".gguf")

    def write_huge(path):
        save_file(
            {"w": torch.randint(1 << 14, (inputs.scaled(50_000), 20_000), dtype=torch.int16).view(torch.half)}, path
        )

    huge, turn = inputs.made("huge.safetensors", write_huge), torch_rewrite(lambda tensor: tensor.T.contiguous())
    ours = saving(lambda store: store.transpose("w"))
    yield case("Transpose and save, one 2 GB tensor", huge, ours, turn, "torch", target=1.5)

    def script(source, target):
        tensors = f"{{name: w.half() for name, w in load_file({str(source)!r}).items()}}"
        python(f"from safetensors.torch import load_file, save_file; save_file({tensors}, {str(target)!r})")

    def convert(source, target):
        command("convert", source, target, "--dtype", "float16")

    yield case("workbench convert, 1 GB to float16", brain, convert, script, "torch script", own_process=True)
    yield Case(
        "Preview a cast, 1 GB bfloat16 to float16",
        lambda: wb.open(brain).cast("float16").preview(),
        lambda: torch_preview(brain),
        "tuned torch",
        same_losses,
        [brain],
        2,
    )
    inputs.scratch()
