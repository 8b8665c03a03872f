"""Finding a checkpoint's quantised modules by their names. Every overview does it, so it works on whole columns."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import compress, repeat
from math import prod
from weakref import WeakKeyDictionary

import numpy as np

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import WorkbenchError
from workbench.core.listing import Listing
from workbench.core.parallel import in_parallel
from workbench.core.sources import reading
from workbench.core.text import printable, some
from workbench.core.tiles import Shape
from workbench.core.types import Array
from workbench.formats.comfy_metadata import COMFY_KEY
from workbench.formats.onnx.quantisation import Quantisation
from workbench.formats.tensorflow import lite
from workbench.quantised import bitsandbytes, comfy, compressed_tensors, fp4, fp8, gptq, mlx, onnx, tflite
from workbench.quantised.module import ACTIVATION_ENDINGS, Layout, Module
from workbench.quantised.packing import ModuleGroup, Packing, incomplete_modules
from workbench.quantised.settings import Settings, method_of

LAYOUTS = tuple(
    layout for scheme in (comfy, fp8, gptq, bitsandbytes, fp4, compressed_tensors, mlx) for layout in scheme.LAYOUTS
)
METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "gptq", "awq", "bitsandbytes", "mxfp4", "compressed-tensors", "modelopt")
# Every scheme has a tensor of one of these dtypes.
_CODE_DTYPES = frozenset({"int4", "uint4", "uint8", "int8", "int32", "uint32", "float4_e2m1fn", *fp8.FP8})
_UNKNOWN_CODE_DTYPES = _CODE_DTYPES | {"int16", "uint16"}
_ALWAYS_CODES = ("qweight", "weight_packed")
_LIKELY_CODES = ("weight", "kernel", "W_q", "_data", "codes")  # the last three are HQQ's, Quanto's and AQLM's
_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".k_zero_point", ".v_zero_point", ".q_zero_point")


_detected: WeakKeyDictionary[Checkpoint, Packing | None] = WeakKeyDictionary()


def detect(checkpoint: Checkpoint) -> Packing | None:
    """The checkpoint's packed quantisation, or None. GGUF's blocks are dtypes, so they need none."""
    if checkpoint in _detected:
        return _detected[checkpoint]
    packing = _Search(checkpoint).packing()
    if checkpoint.selected_from:
        packing = _with_incomplete_modules(checkpoint, checkpoint.selected_from, packing)
    if not (packing and packing.problem):  # a read that failed may work next time
        _detected[checkpoint] = packing
    return packing


def _with_incomplete_modules(part: Checkpoint, whole: Checkpoint, packing: Packing | None) -> Packing | None:
    """A selection may hold codes without their scales. Only the checkpoint that it was taken from shows that."""
    if (original := detect(whole)) is None:
        return packing
    for codes, lost in incomplete_modules(whole.listing, original, part.listing):
        problem = (
            f"{codes!r:.300} holds quantised codes ({original.scheme}), and was selected without {lost!r:.300}. "
            "Select whole modules, or call dequantize() first and select after."
        )
        nothing_found = Packing("", None, "", [], np.zeros(len(part.listing), bool), original.settings, [])
        return replace(
            packing or nothing_found, scheme=original.scheme, params=None, problem=problem, lacks_scales=True
        )
    return packing


def refusal(name: str, why: object) -> str:
    return f"{name!r:.300} cannot be dequantised: {str(why).removesuffix('.')}."


def _last_segments(names: Iterable[str]) -> str:
    """The few distinct last segments of the names, which rule out most endings at once."""
    return "\0".join({name.rpartition(".")[2] for name in names}) + "\0"


def _occurs(ending: str, leaves: str) -> bool:
    return ending.rpartition(".")[2] + "\0" in leaves


class _Search:
    """Tries each layout in turn. A tensor that belongs to a module is "claimed", and later layouts pass over it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.listing: Listing = checkpoint.listing
        self.settings = Settings(checkpoint.config, checkpoint.folder, checkpoint.metadata)
        self.torch_metadata = checkpoint.metadata if checkpoint.format == "pytorch" else {}
        self.remote = bool(checkpoint.folder and checkpoint.folder.remote)
        self.graph = checkpoint.extra if isinstance(checkpoint.extra, Quantisation) else None
        self.is_archive = checkpoint.format == "archive"
        self.absent = (checkpoint.selected_from or checkpoint).absent
        self.claims: list[tuple[list[str], Array]] = []
        self.schemes: Counter[str] = Counter()
        self.problems: list[str] = []
        self.claimed = np.zeros(len(self.listing), bool)

    def packing(self) -> Packing | None:
        listing, found = self.listing, []
        self._check_methods()
        if self.graph:
            found = self._find_in_graph(self.graph)
        if self.graph and not self.is_archive:  # an archive's other members may be packed in any way
            self._check_leftovers()  # of several files that were opened together, only the first gives its graph
        elif not self.problems and _CODE_DTYPES.intersection(dtype.name for dtype in set(listing.dtypes.tolist())):
            found += [group for layout in LAYOUTS if (group := self._find(layout))]
            self._check_leftovers()
            self._check_absent()
            self._check_comfy_entry(found)
        if not self.schemes:
            return None
        if self.problems and not self.graph:
            self._claim_unknown_modules()
        if any(options.get("kv_cache_scheme") for options in self.settings):
            self.claimed |= [name.endswith(_CACHE_SCALES) for name in listing.names.tolist()]
        is_auxiliary, params = self.claimed.copy(), int(listing.params[listing.counted & ~self.claimed].sum())
        for group in found:
            is_auxiliary[group.rows] = False
            shapes = group.shapes
            if group.layout.keeps_ties:
                shapes = list(compress(shapes, listing.counted[group.rows].tolist()))
            params += sum(prod(shape) * count for shape, count in Counter(shapes).items())
        scheme = printable(" + ".join(sorted(scheme for scheme, _ in self.schemes.most_common(4))), 200)
        problem = next(iter(self.problems), "")
        return Packing(scheme, None if problem else params, problem, found, is_auxiliary, self.settings, self.claims)

    def _check_methods(self) -> None:
        for options in self.settings:
            sparsity = options.get("sparsity_config")
            stored = sparsity.get("format", "dense") if isinstance(sparsity, dict) else "dense"
            method = method_of(options) if stored == "dense" else f"compressed-tensors {stored}"
            if options.get("transform_config"):  # the weights are stored rotated
                method += " with transforms"
            if method and method not in METHODS:
                self.schemes[method] += 1
                self.problems.append(
                    f"The config says that the weights are quantised with {method!r:.100}, and only "
                    f"{some(METHODS, len(METHODS))} and MLX can be decoded. Dequantise them with their own library."
                )

    @cached_property
    def _last_segments(self) -> str:
        return _last_segments(self.listing.names.tolist())

    def _occurs(self, ending: str) -> bool:
        return _occurs(ending, self._last_segments)

    def _rows(self, prefixes: list[str], ending: str) -> Array:
        """The row of each prefix's tensor with this ending, or -1."""
        rows = map(self.listing.rows.get, [prefix + ending for prefix in prefixes], repeat(-1))
        return np.fromiter(rows, np.intp, len(prefixes))

    def _find(self, layout: Layout) -> ModuleGroup | None:
        listing = self.listing
        if not (self._occurs(layout.marker) and self._occurs(layout.codes)):
            return None
        if layout.in_comfy_metadata and not self.settings.comfy_layers:
            return None
        open_rows = ~self.claimed
        if layout.dtypes is not None:
            open_rows &= np.logical_or.reduce([listing.dtype_names == name for name in layout.dtypes])
        rows = np.flatnonzero(open_rows)
        rows = rows[[name.endswith(layout.codes) for name in listing.names[rows].tolist()]] if rows.size else rows
        prefixes = [name.removesuffix(layout.codes) for name in listing.names[rows].tolist()]
        markers = self._rows(prefixes, layout.marker)
        paired = markers >= 0
        if layout.in_comfy_metadata:
            paired &= np.array([bool(self.settings.comfy_layer(prefix)) for prefix in prefixes], bool)
        if not paired.any():
            return None
        rows, markers, prefixes = rows[paired], markers[paired], list(compress(prefixes, paired.tolist()))
        members = np.array([rows, markers, *(self._rows(prefixes, end) for end in filter(self._occurs, layout.others))])
        return self._claim_and_describe(layout, prefixes, members)

    def _find_in_graph(self, graph: Quantisation) -> list[ModuleGroup]:
        rows, found = self.listing.rows, []
        for tensor in graph.tensors:
            if tensor.codes in rows:
                layout = tflite.layout_of(tensor) if tensor.is_tflite else onnx.layout_of(tensor, self.listing)
                names = layout.codes, layout.marker, *layout.others
                found.append(self._claim_and_describe(layout, [""], np.array([[rows.get(name, -1)] for name in names])))
        self.claimed[[rows[name] for name in graph.activation_parameters if name in rows]] = True
        return found

    def _claim_and_describe(self, layout: Layout, prefixes: list[str], members: Array) -> ModuleGroup:
        rows, markers = members[:2]
        self.claimed[members[members >= 0]] = True
        self.claims.append((prefixes, members))
        described = list(self._describe_all(layout, prefixes, rows, markers))
        self.schemes.update(scheme for scheme, _ in described)
        known = [shape is not None for _, shape in described]
        shapes = [shape for _, shape in described if shape is not None]
        return ModuleGroup(layout, list(compress(prefixes, known)), rows[known], shapes, members[:, known])

    def _describe_all(
        self, layout: Layout, prefixes: list[str], rows: Array, markers: Array
    ) -> Iterator[tuple[str, Shape | None]]:
        def describe(prefix: str) -> tuple[str, Shape | None]:
            try:
                return layout.describe(Module(layout, prefix, self.listing, self.settings))
            except WorkbenchError as error:
                self.problems.append(refusal(prefix + layout.weight, error))
                return layout.name, None

        if not layout.by_shapes:
            with reading():
                return iter(in_parallel(describe, prefixes, self.remote))
        columns = self.listing.shapes, self.listing.dtypes
        # Modules whose codes and markers have equal shapes and dtypes are alike, so one of each kind is described.
        kinds = list(zip(*(column[part].tolist() for column in columns for part in (rows, markers)), strict=True))
        one_of_each = dict(zip(kinds, prefixes, strict=True))
        descriptions = {kind: describe(prefix) for kind, prefix in one_of_each.items()}
        return map(descriptions.__getitem__, kinds)

    def _check_absent(self) -> None:
        """Scales in a missing shard would leave their codes to pass for weights."""
        listing, leaves = self.listing, _last_segments(self.absent)
        # ComfyUI's layouts come last here, so that a lost scale of another scheme is not put down to them.
        layouts = sorted(LAYOUTS, key=lambda layout: layout in comfy.LAYOUTS)
        companions = [(layout, ending) for layout in layouts for ending in (layout.marker, *layout.others)]
        for layout, ending in companions:
            if ending in ACTIVATION_ENDINGS or not _occurs(ending, leaves):
                continue
            for name in self.absent:
                codes = name.removesuffix(ending) + layout.codes
                is_beside_codes = codes in listing and listing[codes].dtype.name in (layout.dtypes or _CODE_DTYPES)
                if name.endswith(ending) and name not in listing and is_beside_codes:
                    self.schemes.setdefault(layout.name, 1)
                    self.problems.append(refusal(codes, f"{name!r:.300} is lost: {self.absent[name]}"))
                    return

    def _check_comfy_entry(self, found: list[ModuleGroup]) -> None:
        """Without their settings, ComfyUI's layers would pass for those of a scheme with the same names."""
        if self.settings.has_broken_comfy_entry and any(group.layout not in comfy.LAYOUTS for group in found):
            self.problems.append(
                f"The weights cannot be dequantised: ComfyUI's settings for them, {COMFY_KEY} in the metadata, are "
                "not valid JSON. Download or quantise the model again."
            )

    def _claim_unknown_modules(self) -> None:
        """In a scheme that is not known, whatever lies beside codes may be their scales."""
        listing, siblings = self.listing, dict[str, list[int]]()
        for row in np.flatnonzero(~self.claimed).tolist():
            module, dot, leaf = listing.names[row].rpartition(".")
            if leaf != "bias":
                siblings.setdefault(module + dot, []).append(row)
        for prefix, rows in siblings.items():
            codes = [row for row in rows if listing.dtypes[row].name in _UNKNOWN_CODE_DTYPES and listing.shapes[row]]
            others = [row for row in rows if row not in codes] if prefix and codes else []
            if codes:
                self.claims.append(([prefix], np.array([*codes, *others])[:, None]))

    def _check_leftovers(self) -> None:
        """Codes without their scales must not pass for weights."""
        listing = self.listing
        rows = [row for row in np.flatnonzero(~self.claimed).tolist() if listing.dtypes[row].name in _CODE_DTYPES]
        for row in rows:
            name, dtype = listing.names[row], listing.dtypes[row]
            if f"{name}.q_scheme" in self.torch_metadata:
                self.schemes["torch.quantize"] += 1
                why = "torch.quantize's tensors are not decoded. Its values are (integer - q_zero_point) * q_scale"
                self.problems.append(refusal(name, why))
                return
            if onnx.CODES_SUFFIX.search(name) and self._has_onnx_scale(name):
                self.schemes["ONNX"] += 1
                why = "only its ONNX graph says how. Open the .onnx file, and call dequantize() before saving"
                self.problems.append(refusal(name, why))
                return
            if name + lite.SCALE in listing or (dtype.name in ("int4", "int8") and name + lite.BLOCK_SCALES in listing):
                self.schemes["TFLite"] += 1
                why = "only its TFLite file says how. Open that, and call dequantize() before saving"
                self.problems.append(refusal(name, why))
                return
            declared = self.settings.of(name) and len(listing.shapes[row]) > 1
            is_declared_codes = declared and (dtype.is_floating or name.endswith(("weight", "blocks")))
            if name.endswith(_ALWAYS_CODES) or is_declared_codes or self._has_unknown_scale(row):
                if not self.schemes:
                    self.schemes[method_of(self.settings.of(name)) or "Packed integers"] += 1
                why = f"it holds {dtype} codes, but no scales of a known scheme are beside it"
                self.problems.append(refusal(name, why) + " If they were left out, dequantise first and select after.")
                return

    def _has_unknown_scale(self, row: int) -> bool:
        """With no config to name the method, a scale beside a matrix of codes still gives it away."""
        module, _, leaf = self.listing.names[row].rpartition(".")
        return leaf in _LIKELY_CODES and len(self.listing.shapes[row]) > 1 and module in self._modules_with_scales

    @cached_property
    def _modules_with_scales(self) -> set[str]:
        parts = (name.rpartition(".") for name in self.listing.names.tolist() if "scale" in name)
        return {module for module, _, leaf in parts if "scale" in leaf}

    def _has_onnx_scale(self, codes: str) -> bool:
        return any(
            onnx.CODES_SUFFIX.sub(ending, codes) in self.listing for ending in ("_scale", "_scales", "_DQ_scales")
        )
