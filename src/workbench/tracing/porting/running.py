"""One pass of a model on values that are not its own, and the random values and input that a search runs on."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from workbench.core.errors import ArgumentError
from workbench.tracing import tf32
from workbench.tracing.guard import left_as_found, own_tensors
from workbench.tracing.inputs import Arguments, has_values, tensors_in

_POOL = 100_003  # a prime, so that no row of a matrix that repeats the pool equals another
_STRIDE = 61  # between the places in the pool at which two matrices start
_CENTRED_ON_ZERO = re.compile(r"bias|mean|beta|^b(_|\d|$)")
_NOT_TOKENS = re.compile("mask|position|type|segment|length|grid|size|shape")


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


class Model:
    """A torch module and its state. A tensor that has several names goes by the first."""

    def __init__(self, module: Any, side: str) -> None:
        if not isinstance(module, torch.nn.Module):
            raise ArgumentError(
                f"wb.port runs two torch modules, and the {side} is a {type(module).__name__}. "
                "Load the weights into their own model first. wb.diff and wb.diagnose need no model."
            )
        if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
            raise ArgumentError(f"The {side} holds TorchScript, whose calls cannot be watched. Give the Python module.")
        self.module, self.side = module, side
        self.tensors: dict[str, Any] = {}
        self.first_names: dict[str, str] = {}  # for every name in the state dict
        seen: dict[int, str] = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if not isinstance(tensor, torch.Tensor) or not has_values(tensor):
                raise ArgumentError(
                    f"The {side}'s {name!r} is not a plain tensor with values: it is on the meta device, lazy, "
                    "quantised or sharded. wb.port runs the model, so build it on a real device, with float weights."
                )
            self.first_names[name] = seen.setdefault(id(tensor), name)
            self.tensors[self.first_names[name]] = tensor
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        self._narrow = [each for part in module.modules() for each in own_tensors(part).values() if _is_narrow(each)]
        is_double = any(tensor.dtype == torch.float64 for tensor in module.parameters())
        self.dtype = torch.float64 if is_double else torch.float32

    def weights(self, other: "Model") -> list[str]:
        """The tensors that the search must place: parameters, and the buffers that the other model may store too."""
        layers = {id(module.weight) for module in other.module.modules() if isinstance(module, torch.nn.Linear)}
        theirs = [each for each in other.tensors.values() if each.is_floating_point() and id(each) not in layers]
        sizes = {tensor.numel() for tensor in theirs if tensor.ndim > 1 or not isinstance(tensor, torch.nn.Parameter)}
        return [
            name
            for name, tensor in self.tensors.items()
            if (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel()
            if isinstance(tensor, torch.nn.Parameter) or (tensor.numel() in sizes and not _is_mask(tensor))
        ]

    @contextmanager
    def _holding(self, values: Mapping[str, Any]) -> Iterator[None]:
        """The model in evaluation mode, with these values for its own. Half precision or TF32 would hide a fault."""
        is_inference = any(tensor.is_inference() for tensor in self.tensors.values())
        with (
            torch.inference_mode(is_inference),  # as the model was made, whatever mode the caller is in
            left_as_found(self.module),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            tf32.turned_off(),
        ):
            with torch._C.DisableTorchFunction():
                for name, value in values.items():
                    self.assign(name, value)
                for module in self.module.modules():
                    vars(module)["training"] = False  # eval() may be overridden to change weights
                for tensor in self._narrow:
                    if _is_narrow(tensor):  # unless it has just been given a wider value
                        tensor.data = tensor.data.to(self.dtype)
            yield

    def assign(self, name: str, value: Any) -> None:
        tensor = self.tensors[name]
        dtype = self.dtype if _is_narrow(tensor) else tensor.dtype
        value = value.detach().to(tensor.device, dtype)
        if value.is_inference() != tensor.is_inference():  # torch does not let one kind hold the other's values
            with torch.inference_mode(tensor.is_inference()):
                value = value.clone()
        tensor.data = value

    def run(self, values: Mapping[str, Any], arguments: Arguments, watcher: Any = None) -> Any:
        try:
            with self._holding(values):
                own = arguments.copy()
                for _, tensor in tensors_in(tuple(own)):
                    if tensor.is_floating_point():
                        tensor.data = tensor.data.to(self.dtype)
                with watcher or nullcontext():
                    return self.module(*own.positional, **own.keywords)
        except Exception as error:
            raise ArgumentError(
                f"The {self.side} does not run on these inputs: {type(error).__name__}: {error!s:.300}\n"
                f"Both models get the same arguments. wb.trace({self.side}, inputs) shows where it fails."
            ) from error


def _is_narrow(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.element_size() < 4)


def _is_mask(tensor: Any) -> bool:
    return tensor.ndim > 1 and bool(((tensor == 0) | (tensor == 1) | (tensor < -1e3)).all())


class RandomValues:
    """Values that differ from tensor to tensor, since equal norms and zero biases would hide a wrong pairing.

    Matrices are overlapping views of a few pools, so they take next to no time or memory.
    """

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, shape: Any) -> Any:
        return torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)

    def for_models(self, *sides: tuple[Model, list[str]]) -> list[dict[str, Any]]:
        values = [dict[str, Any]() for _ in sides]
        by_scale: dict[float, list[tuple[dict[str, Any], str, Any]]] = {}
        for side, (model, names) in zip(values, sides, strict=True):
            for name in names:
                tensor = model.tensors[name]
                if tensor.squeeze().ndim < 2:
                    side[name] = self._vector(name, tensor.shape)
                else:  # a scale at which activations neither die out nor make attention chaotic
                    scale = 1.2 / tensor[0].numel() ** 0.5 if tensor.ndim > 3 else 0.7 / tensor.shape[-1] ** 0.5
                    by_scale.setdefault(scale, []).append((side, name, tensor))
        noise = self.normal(_POOL).numpy()
        for scale, members in by_scale.items():
            length = max(tensor.numel() for *_, tensor in members) + _STRIDE * len(members)
            start = np.roll(noise, -round(1 / scale**2 * _STRIDE))[:length]  # so that no pool is a multiple of another
            pool = torch.from_numpy(np.resize(start * scale, length))
            for number, (side, name, tensor) in enumerate(members):
                side[name] = pool[number * _STRIDE :][: tensor.numel()].view(tensor.shape)
        return values

    def _vector(self, name: str, shape: Any) -> Any:
        noise = self.normal(shape)
        return 0.1 * noise if _CENTRED_ON_ZERO.search(leaf_of(name)) else (0.2 * noise).exp()

    def other_input(self, arguments: Arguments) -> Arguments:
        """An input of the same kind, with variety even where the given one is all zeros. Masks stay as they are."""
        varied = arguments.copy()
        for position, (keys, tensor) in enumerate(tensors_in((varied.positional, varied.keywords))):
            if not has_values(tensor) or tensor.numel() < 2 or _NOT_TOKENS.search(keys[-1]):
                continue
            is_main = position == 0 or keys[-1].endswith(("ids", "tokens", "values", "features"))
            if tensor.is_floating_point() and (is_main or not _is_mask(tensor)) and tensor.isfinite().all():
                wide = tensor.float()
                tensor.copy_(wide.mean() + (wide.std() or 1.0) * self.normal(tensor.shape).to(wide))
            elif tensor.dtype in (torch.int64, torch.int32) and is_main:
                ids = tensor.flatten()[self.normal(tensor.numel()).argsort()]
                if ids.min() == ids.max():
                    ids[::2] = abs(ids[0].item() - 1)  # a neighbour that is in any vocabulary
                tensor.copy_(ids.view(tensor.shape))
        return varied

    def jittered(self, tensor: Any) -> Any:
        """The values, each moved by about its last bit in float32."""
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * (
            1 + 2**-23 * self.normal(tensor.shape).to(tensor.device)
        )
