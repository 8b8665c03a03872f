"""From a parsed pickle, PyTorch's or a plain one, to named tensors and metadata. Nested keys are joined with dots."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product
from math import prod
from pathlib import PurePosixPath
from typing import Any

from workbench.core import limits, tiles
from workbench.core.arrays import UnreadableArray
from workbench.core.checkpoint import Finding
from workbench.core.errors import FormatError, LimitError, WorkbenchError
from workbench.formats.numpy_header import Header
from workbench.formats.pickles.objects import Call, Global, Pairs, Persistent, Pickle, Skipped
from workbench.formats.pytorch.arrays import Arrays
from workbench.formats.pytorch.notes import notes
from workbench.formats.pytorch.records import DICTS, SCALARS, NotPlain, attributes, described, plain
from workbench.formats.pytorch.tensors import (
    MALFORMED,
    Locate,
    bytes_of,
    dtype_of,
    entries,
    numpy_header,
    shape_of,
    storage_of,
    storages,
)
from workbench.formats.rows import Rows
from workbench.storage.files import File
from workbench.storage.parts import Embedded

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_SCRIPT_NOISE = ("training", "_is_full_backward_hook")
_SETTINGS_OBJECTS = ("config", "args", "hparams")
_PADDLE_NAMES = "StructuredToParameterName@@"  # a key of each state dict that Paddle saves
_LONGEST_VALUE = 1 << 20  # bytes that are read from the file for one entry of the metadata
_TYPICAL_NAME = 128  # characters; a longer name counts as several steps
# Where torch's _rebuild_tensor_v2 and _v3 take the arguments that follow storage, offset, shape and strides.
_V2_FLAGS, _V3_DTYPE, _V3_FLAGS = 6, 6, 7

Handler = Callable[["Tree", Call, str], None]


def _optional(args: Any, position: int) -> Any:
    return args[position] if len(args) > position else None


class Tree:
    """Walks a pickle. A shared part is visited under each of its names, so the total work is limited."""

    def __init__(self, file: File) -> None:
        self.file, self.rows = file, Rows(file)
        self.metadata: dict[str, Any] = {}
        self._arrays = Arrays(file, self.rows)
        self.lost = self._arrays.lost
        self._unhandled: dict[str, None] = {}  # classes and functions that are not on the allow-list
        self._unlisted = 0
        self._quantised: list[str] = []
        self._long_values: dict[Skipped, str | bytes] = {}
        self._modules: list[str] = []  # the classes of the modules that the walk is inside

    def add(self, pickle: Pickle, name: str, locate: Locate | None = None, big_endian: bool = False) -> None:
        """List what a pickle holds, under `name`."""
        self._arrays.start_pickle(name, locate, big_endian)
        self._work_left = 200_000 + 4 * pickle.steps
        self._ancestors: set[int] = set()
        self._tensorless: dict[int, str] = {}  # by the id of a container with no tensor, the name that it was listed by
        self._settings_by_id: dict[int, Any] = {}
        self._is_paddle = type(pickle.root) is Pairs and _PADDLE_NAMES in pickle.root[::2]
        self._visit(pickle.root, name)
        self._unhandled |= {path: None for path in pickle.names if path not in _HANDLERS}
        if len(used := self._arrays.used_storages) < len(pickle.references):
            self._unlisted += len(storages(pickle).keys() - used)

    def notes(self) -> Iterator[Finding]:
        return notes(self.file, self._unhandled, self._unlisted, self._quantised)

    def _count_work(self, work: int) -> None:
        self._work_left -= work
        if self._work_left < 0:
            raise LimitError(
                f"The pickle in {self.file.source.name} refers to its own parts so often that listing them would "
                "not end. It is damaged or hostile: get it again from a source that you trust."
            )

    def _leaf_name(self, name: str) -> str:
        return name or PurePosixPath(self.file.name).stem

    def _add_metadata(self, name: str, value: Any) -> None:
        self.metadata[self._leaf_name(name)] = value

    def _visit(self, value: Any, name: str) -> None:
        self._count_work(1 + len(name) // _TYPICAL_NAME)
        kind = type(value)
        if kind is Call and value.path == "torch._utils._rebuild_tensor_v2":  # nearly every entry of a large file
            self._checked(Tree._tensor, value, name)
        elif isinstance(value, SCALARS):
            self._add_metadata(name, str(value) if isinstance(value, str) else value)
        elif kind is Global:
            self._add_metadata(name, value.path)
        elif kind is Skipped:
            self._add_metadata(name, self._long_value(value))
        elif kind is Persistent:
            self._checked(Tree._storage, Call(None, (value,)), name)
        elif id(value) in self._ancestors:
            self._add_metadata(name, "<a reference to a container of this entry>")
        elif kind in (list, tuple) and self._is_flat(value):
            self._add_metadata(name, kind(str(item) if isinstance(item, str) else item for item in value))
        elif id(value) in self._tensorless:
            self._add_metadata(name, f"<the same as {self._tensorless[id(value)]}>")
        else:
            limits.enforce(len(self._ancestors), limits.NESTING, "levels of nesting", self.file.source.name)
            self._ancestors.add(id(value))
            tensors, others = len(self.rows), len(self.metadata)
            if kind is Call:
                self._checked(_HANDLERS.get(value.path, Tree._object), value, name)
            else:
                self._children(entries(value) if kind is Pairs else enumerate(value), name)
            self._ancestors.remove(id(value))
            if len(self.rows) == tensors and len(self.metadata) > others + 100:
                self._tensorless[id(value)] = name

    def _long_value(self, value: Skipped) -> str | bytes:
        if value.size > _LONGEST_VALUE:
            return f"<{value.size:,} bytes>"
        if value not in self._long_values:
            self._long_values[value] = plain(value.read(), self._count_work)
        return self._long_values[value]

    def _is_flat(self, items: Any) -> bool:
        self._count_work(len(items))
        return all(isinstance(item, SCALARS) for item in items)

    def _children(self, children: Iterable[tuple[Any, Any]], name: str) -> None:
        limits.enforce(len(name), limits.NESTED_NAME, "characters in one name", self.file.source.name)
        prefix = f"{name}." if name else ""
        for key, child in children:
            self._visit(child, prefix + (str(key) if isinstance(key, str) else described(key)))

    def _checked(self, handler: Handler, call: Call, name: str) -> None:
        try:
            handler(self, call, name)
        except WorkbenchError:
            raise
        except MALFORMED as error:
            raise FormatError(
                f"In {self.file.source.name}, the record of {self._leaf_name(name)!r:.200} is not as PyTorch or "
                f"NumPy writes it: {error!s:.200}. The file is damaged: download or save it again."
            ) from None

    def _tensor(self, call: Call, name: str) -> None:
        self._arrays.add_tensor(self._leaf_name(name), call.args, None, _optional(call.args, _V2_FLAGS))

    def _typed_tensor(self, call: Call, name: str) -> None:
        dtype, flags = dtype_of(call.args[_V3_DTYPE]), _optional(call.args, _V3_FLAGS)
        self._arrays.add_tensor(self._leaf_name(name), call.args, dtype, flags)

    def _storage(self, call: Call, name: str) -> None:
        (reference,) = call.args
        _, _, count, _ = storage_of(reference)
        self._arrays.add_tensor(self._leaf_name(name), (reference, 0, (count,), (1,)))

    def _quantised_tensor(self, call: Call, name: str) -> None:
        name = self._leaf_name(name)
        self._arrays.add_tensor(name, call.args)
        self._quantised.append(name)
        self._children(zip(("q_scheme", "q_scale", "q_zero_point", "q_axis"), call.args[4], strict=False), name)

    def _sparse_tensor(self, call: Call, name: str) -> None:
        layout, parts = call.args
        is_coo = "sparse_coo" in described(layout)
        keys = ("indices", "values", "shape") if is_coo else ("compressed_indices", "indices", "values", "shape")
        self._children(zip(keys, parts, strict=False), self._leaf_name(name))

    def _meta_tensor(self, call: Call, name: str) -> None:
        why = "it was saved from the meta device, which holds shapes but no values"
        dtype, shape = call.args[:2]
        self.rows.add(self._leaf_name(name), UnreadableArray(shape_of(shape), dtype_of(dtype), why))

    def _subclass(self, call: Call, name: str) -> None:
        """A wrapper, such as a DTensor or a torchao weight, keeps its values in attributes."""
        function, _, args, state = call.args
        if type(function) is Global and function.path == "torch._utils._rebuild_wrapper_subclass":
            self._state(state, self._leaf_name(name))
        else:
            inner = Call(function, args)
            self._visit(inner, name)
            self._tensorless.pop(id(inner), None)  # its id may be used again

    def _first_argument(self, call: Call, name: str) -> None:
        self._visit(call.args[0] if call.args else [], name)

    def _bytes(self, call: Call, name: str) -> None:
        self._add_metadata(name, data := bytes_of(call))
        self._count_work(len(data) // _TYPICAL_NAME)

    def _array(self, call: Call, name: str) -> None:
        shape, dtype, fortran, data = call.state[-4:]
        header = numpy_header(shape, dtype, bool(fortran))
        if not header.holds_objects:
            self._embed(name, header, data)
        elif type(data) is not list or len(data) != prod(header.shape):
            raise ValueError("its objects do not fill its shape")
        elif not header.shape:  # how numpy.save wraps a dict
            self._visit(data[0], name)
        elif self._is_flat(data):
            self._visit(data, name)
        else:
            indexes = (".".join(map(str, index)) for index in product(*map(range, header.shape)))
            self._children(zip(indexes, data, strict=True), self._leaf_name(name))

    def _masked_array(self, call: Call, name: str) -> None:
        """Its values as they are stored, and beside them the mask."""
        _, shape, dtype, fortran, data, mask, _ = call.state
        self._array(Call(None, (), (shape, dtype, fortran, data)), name)
        if (header := numpy_header(shape, dtype, bool(fortran))).dtype.kind != "opaque":
            self._embed(f"{self._leaf_name(name)}.mask", header._replace(descr="|b1"), mask)

    def _jax_array(self, call: Call, name: str) -> None:
        _, _, state = call.args[:3]
        self._array(Call(None, (), state), name)

    def _frozen_dict(self, call: Call, name: str) -> None:
        self._visit(call.args[0] if call.args else attributes(call).get("_dict", call.state), name)

    def _tuple(self, call: Call, name: str) -> None:
        """Outside a state dict, Paddle writes a tensor as a call that makes (its internal name, its array)."""
        match call.args:
            case ((str(), Call() as array),):
                was_paddle, self._is_paddle = self._is_paddle, True
                self._visit(array, name)
                self._is_paddle = was_paddle
            case _:
                self._first_argument(call, name)

    def _buffer_array(self, call: Call, name: str) -> None:
        data, dtype, shape, order = call.args[:4]
        axes = shape_of(call.args[4]) if order == "K" else None
        self._embed(name, numpy_header(shape, dtype, order == "F"), data, axes)

    def _embed(self, name: str, header: Header, data: Any, axes: tiles.Shape | None = None) -> None:
        if self._is_paddle and header.descr == "<u2":  # Paddle has no uint16, and writes bfloat16 as that
            header = header._replace(descr="bfloat16")
        self._arrays.add_numpy(self._leaf_name(name), header, data, axes)

    def _numpy_scalar(self, call: Call, name: str) -> None:
        header = numpy_header((), call.args[0], False)
        if header.dtype.kind == "opaque":
            self._add_metadata(name, f"<a NumPy {header.dtype} scalar>")
            return
        data = Embedded(bytes_of(call.args[1]), self.file.source)
        self._count_work(data.size // _TYPICAL_NAME)
        self._add_metadata(name, header.array(data, 0).values(tiles.whole(())).item())

    def _dict(self, call: Call, name: str) -> None:
        if call.args and type(call.args[0]) in (list, tuple):  # as Python 2 wrote an OrderedDict
            self._children(call.args[0], name)
        self._children(entries(call.pairs or []), name)

    def _object(self, call: Call, name: str) -> None:
        """Anything else: whatever it was given is listed, so that no tensor inside it is missed."""
        self._count_work(len(call.state) if type(call.state) is Pairs else 0)
        state = attributes(call)
        if "_parameters" in state and "_modules" in state:
            self._modules.append(call.path)
            self._module(state, name)
            self._settings(state, name)
            self._modules.pop()
            return
        if call.path.startswith("__torch__.") and state:
            self._children(((key, item) for key, item in state.items() if key not in _SCRIPT_NOISE), name)
            return
        if not call.pairs and not call.items:
            self._add_metadata(name or "class", f"<{described(call)}>")
        if type(call.args) is tuple and not self._is_flat(call.args):
            inner = [(n, arg) for n, arg in enumerate(call.args) if type(arg) is not Global and arg is not None]
            self._children(inner, name)
        self._children(entries(call.pairs or []), name)
        self._children(enumerate(call.items or []), name)
        self._state(call.state, name)

    def _state(self, state: Any, name: str) -> None:
        has_slots = type(state) is tuple and len(state) == 2 and all(p is None or type(p) is Pairs for p in state)
        for part in state if has_slots else (state,):
            if type(part) is Pairs:
                self._children(entries(part), name)
            elif part is not None:
                self._children([("state", part)], name)

    def _module(self, state: dict[str, Any], name: str) -> None:
        """A whole `nn.Module` gives the names of its state dict."""
        transient = state.get("_non_persistent_buffers_set")
        transient = transient.args[0] if type(transient) is Call and transient.args else transient
        skipped = set(transient) if type(transient) is list and self._is_flat(transient) else set()
        for part in _MODULE_PARTS:
            members = state.get(part)
            pairs = self._module_members(members)
            self._count_work(len(pairs))
            self._children(
                ((key, item) for key, item in pairs if item is not None and not (type(key) is str and key in skipped)),
                name,
            )

    def _settings(self, state: dict[str, Any], name: str) -> None:
        """The attributes of the model itself, also inside torch's wrappers. Those of its layers would bury them."""
        *outer, own = (path.startswith("torch.") for path in self._modules)
        if outer and (own or not all(outer)):
            return
        for key, item in state.items():
            if key in _SETTINGS_OBJECTS:
                self._children([(key, item)], name)
            elif key[:1] != "_" and key != "training":
                with suppress(NotPlain):
                    if id(item) not in self._settings_by_id:  # many modules may share one vocabulary
                        self._settings_by_id[id(item)] = plain(item, self._count_work)
                    self._add_metadata(f"{name}.{key}" if name else str(key), self._settings_by_id[id(item)])

    @staticmethod
    def _module_members(members: Any) -> list[Any]:
        if type(members) is not Call:
            return list(entries(members or []))
        return list(members.args[0] if members.args else entries(members.pairs or []))


def _each(prefixes: tuple[str, ...], names: str, handler: Handler) -> dict[str, Handler]:
    return {f"{prefix}.{name}": handler for prefix in prefixes for name in names.split()}


_UTILS, _BUILTINS = ("torch._utils",), ("builtins", "__builtin__")
_NUMPY = ("numpy.core", "numpy._core")
_WRAPPERS = "_rebuild_parameter _rebuild_parameter_with_state _rebuild_device_tensor_from_numpy"
_SCRIPT_WRAPPERS = "build_intlist build_tensorlist build_doublelist build_boollist restore_type_tag"
# The allow-list: the only names that mean anything here. Each maps to code of ours that reads the arguments.
_HANDLERS: dict[str, Handler] = {
    **_each(_UTILS, "_rebuild_tensor _rebuild_tensor_v2", Tree._tensor),
    **_each(_UTILS, "_rebuild_tensor_v3", Tree._typed_tensor),
    **_each(_UTILS, "_rebuild_qtensor", Tree._quantised_tensor),
    **_each(_UTILS, "_rebuild_sparse_tensor", Tree._sparse_tensor),
    **_each(_UTILS, "_rebuild_meta_tensor_no_storage", Tree._meta_tensor),
    **_each(_UTILS, f"{_WRAPPERS} _rebuild_device_tensor_from_cpu_tensor", Tree._first_argument),
    **_each(("torch._tensor",), "_rebuild_from_type _rebuild_from_type_v2", Tree._subclass),
    **_each(("torch",), "Size nn.parameter.Parameter", Tree._first_argument),
    **_each(("torch.jit._pickle",), _SCRIPT_WRAPPERS, Tree._first_argument),
    **_each(_BUILTINS, "set frozenset bytearray", Tree._first_argument),
    **_each(_BUILTINS, "bytes", Tree._bytes),
    **_each(("_codecs",), "encode", Tree._bytes),
    **_each(_NUMPY, "multiarray._reconstruct", Tree._array),
    **_each(_NUMPY, "numeric._frombuffer", Tree._buffer_array),
    **_each(_NUMPY, "multiarray.scalar", Tree._numpy_scalar),
    **_each(("numpy.ma.core",), "_mareconstruct", Tree._masked_array),
    **_each(("jax._src",), "array._reconstruct_array device_array.reconstruct_device_array", Tree._jax_array),
    **_each(("flax.core.frozen_dict",), "FrozenDict", Tree._frozen_dict),
    **_each(_BUILTINS, "tuple", Tree._tuple),
    **dict.fromkeys(DICTS, Tree._dict),
}
