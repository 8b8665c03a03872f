"""`wb.axera.connect`, and the `Device` that it gives."""

import os
import threading
import weakref
from collections.abc import Generator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from workbench.axera import settings
from workbench.axera.arguments import checked, optional
from workbench.axera.device import transfer
from workbench.axera.device.info import GEMMA4_ON_CARDS, DeviceInfo
from workbench.axera.device.link import Link
from workbench.axera.device.targets import parse_target
from workbench.axera.device.transfer import DeviceFolder, DevicePath, DeviceSource
from workbench.axera.language_model import LanguageModel
from workbench.axera.layout import SIDE_FILES, Layout
from workbench.axera.prompts import Prompter
from workbench.axera.tokenizer_check import own_prompter
from workbench.axera.worker import wire
from workbench.axera.worker.graphs import Array, Event
from workbench.core.errors import ArgumentError, FormatError, NotFoundError, WorkbenchError, warn
from workbench.core.progress import Progress
from workbench.core.sources import ByteSource, FileSource
from workbench.core.stored import StoredArray
from workbench.store.store import open as open_store
from workbench.views import html

PathLike = str | os.PathLike[str]
_TABLE_DTYPES = ("bfloat16", "float16", "float32", "float64")


def connect(
    target: str = "local",
    *,
    python: PathLike | None = None,
    card: int | None = None,
    folder: PathLike = "~/.cache/tensor-workbench/axera",
    env: Mapping[str, str] | None = None,
    ssh_options: Sequence[str] = (),
    timeout: float = 120,
) -> "Device":
    """Start a worker beside an NPU: "local" for a card or a kernel on the board, or "ssh://[user@]host[:port]".

    The system's ssh is used, with your keys, config and host-key checks; `ssh_options` are more arguments for it.
    Nothing is installed on the device. `python` is its interpreter with axengine, and `env` adds to its environment.
    `card` chooses among several cards, and `folder` is where uploads go. After `timeout` seconds of silence during a
    request, the link is closed.
    """
    timeout, card = checked("timeout", timeout), optional("card", card)
    link = Link(parse_target(target, python, env or {}, ssh_options), timeout)
    try:
        link.call("start", folder=os.fspath(folder), card=card)
        return Device(link)
    except BaseException:
        link.close()
        raise


class Device:
    """An AXERA NPU. pyaxengine runs in a worker process, which ends with `close()`, a `with` block or the kernel.

    A model or folder is a path on this machine, which is uploaded as needed, or one from `upload` or `path`.
    """

    def __init__(self, link: Link) -> None:
        self._link, self._handles, self._uploading = link, count(), threading.Lock()
        self._close = weakref.finalize(self, link.close)
        self._first_info = self.info

    @property
    def info(self) -> DeviceInfo:
        """The chip, the SDK, and how much CMM, RAM and disk are free now."""
        return DeviceInfo.of(self._link.target.name, self._link.call("info"))

    @property
    def log(self) -> str:
        """The last lines that pyaxengine, the driver and ssh printed."""
        return "\n".join(list(self._link.log))

    @property
    def timeout(self) -> float:
        """Seconds of silence during a request, after which the link is closed. It can be set."""
        return self._link.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._link.timeout = checked("timeout", seconds)

    def path(self, path: PathLike) -> DevicePath:
        """Name a file or folder that is already on the device. A relative path starts at the worker's folder."""
        return DevicePath(self._link.call("resolve", path=os.fspath(path))["path"])

    def upload(self, path: PathLike, to: PathLike | None = None, *, overwrite: bool = False) -> DevicePath:
        """Copy a file or folder to the device, skipping what is already there, and give its path there.

        `to` is the folder that it goes into. A file there that an upload did not write is replaced only with
        `overwrite=True`. Hidden files are left out. For a "local" device nothing is copied unless `to` is given.
        """
        local = _local(path)
        if to is None and not self._link.target.login:
            return DevicePath(local)
        root = transfer.mirrored(self._first_info.folder, local) if to is None else self.path(to) / local.name
        found = transfer.files_under(local)
        wanted = {root if file == local else root / file.relative_to(local).as_posix(): file for file in found}
        self._send(wanted, overwrite or to is None)
        return root

    def upload_bytes(self, *paths: PathLike) -> int:
        """The free disk that uploading these files or folders needs, given what is already on the device."""
        if not self._link.target.login:
            return 0
        found = [file for path in paths for file in transfer.files_under(_local(path))]
        return transfer.room_for(self._link, {transfer.mirrored(self._first_info.folder, file): file for file in found})

    def _send(self, wanted: Mapping[Any, Path], overwrite: bool) -> None:
        with self._uploading:
            transfer.send(self._link, wanted, overwrite)

    def _model(self, model: Any) -> str:
        if isinstance(model, DevicePath):
            return model
        path = model if isinstance(model, str | os.PathLike) else getattr(model, "path", None)
        if path is None or os.path.isdir(path):
            raise ArgumentError(f"{model!r:.200} is not one .axmodel file. For a runtime folder, use device.load().")
        return self.upload(path)

    def describe(self, model: Any) -> pd.DataFrame:
        """A model's inputs and outputs in each shape group, as the device's runtime reports them."""
        rows = self._link.call("describe", path=self._model(model))["rows"]
        table = pd.DataFrame(rows, columns=["group", "side", "name", "shape", "dtype"])
        return table.assign(shape=table["shape"].map(tuple))

    def run(self, model: Any, inputs: Mapping[str, Any], *, group: int | None = None) -> dict[str, Array]:
        """Run a model on named arrays. The shape group is the one that fits them, unless `group` names one.

        Floats are rounded to the model's float type; any other change of a value is refused. bfloat16 outputs come
        back as float32.
        """
        request = {"inputs": _arrays(inputs), "group": optional("group", group)}
        outputs = self._link.call("run", path=self._model(model), **request)["outputs"]
        return {
            name: np.array(out, np.float32 if out.dtype.name == "bfloat16" else None) for name, out in outputs.items()
        }

    def benchmark(
        self,
        model: Any,
        inputs: Mapping[str, Any] | None = None,
        *,
        group: int | None = None,
        runs: int = 20,
        warmup: int = 3,
    ) -> pd.DataFrame:
        """Milliseconds for one run, timed on the device: a row for each shape group, on zeros unless given `inputs`.

        The times include pyaxengine's copying of inputs and outputs, and leave out the link.
        """
        request = {
            "runs": checked("runs", runs),
            "warmup": checked("warmup", warmup),
            "group": optional("group", group),
        }
        request["inputs"] = None if inputs is None else _arrays(inputs)
        events = pd.DataFrame(self._link.stream("benchmark", path=self._model(model), **request))
        times = events[~events["warmup"]].groupby("group")["ms"]
        table: Any = times.agg(
            runs="size",
            min_ms="min",
            median_ms="median",
            mean_ms="mean",
            p95_ms=lambda ms: ms.quantile(0.95),
            max_ms="max",
        )
        return table

    def load(
        self, folder: Any, *, tokenizer: Any = None, config: Any = None, allow_card: bool = False
    ) -> LanguageModel:
        """Upload what a runtime folder's language model needs, and load it on the NPU.

        `tokenizer` is a folder, hf://owner/name or an object, for a folder without Hugging Face's tokenizer files.
        `config` is a path, a mapping or an object that takes the place of the folder's. Gemma 4 is reported to give
        garbage on an AXCL card, so there it loads only with `allow_card=True`.
        """
        layout = self._layout(folder, config)
        models = [file.source for file in (*layout.layers(), layout.post())]
        tables = {"embeddings": layout.embeddings()}
        if layout.per_layer_size:
            tables |= {role: layout.side_file(role) for role in SIDE_FILES}
        if self._first_info.is_card and (layout.is_gemma4 or layout.per_layer_size) and not allow_card:
            raise ArgumentError(GEMMA4_ON_CARDS)
        described = {role: _described(table) for role, table in tables.items()}
        layers = len(models) - 1
        request: Event = {
            "windows": layout.windows(),
            "owners": settings.cache_owners(layout.config, layers),
            "eps": settings.norm_eps(layout.config),
        }
        if tokenizer is None:
            prompter = own_prompter(layout, tables["embeddings"].shape[0])
        else:
            prompter = Prompter.find(layout.tokenizer_folder(), layout.config, tokenizer, layout.places)
        if doubt := layout.doubt_about_layers:
            warn(doubt)
        paths = self._placed([*models, *(table.source for table in tables.values())])
        request["models"] = [paths[source.name] for source in models]
        request["tables"] = {role: described[role] | {"path": paths[tables[role].source.name]} for role in tables}

        runner = _DeviceRunner(self, next(self._handles))
        with Progress("Loading", sum(source.size for source in models)) as progress:
            for event in runner.stream("load", **request):
                progress.advance(event.get("loaded", 0))
        name = str(layout.config.get("model_name") or os.path.basename(layout.root.name))
        place = f"{self._first_info.chip or 'AXERA'} NPU at {self._first_info.target}"
        return LanguageModel(runner, event["facts"], prompter, name, place)

    def _layout(self, folder: Any, config: Any) -> Layout:
        if isinstance(folder, DevicePath):
            return Layout.find(DeviceFolder(self._link, folder), config)
        if config is None and isinstance(opened := getattr(folder, "layout", None), Layout):
            return opened
        path = folder if isinstance(folder, str | os.PathLike) else getattr(folder, "path", None)
        if path is None:
            raise ArgumentError(
                f"load takes a compiled runtime folder, not a {type(folder).__name__}. "
                "wb.axera.prepare(store, folder) makes one, and wb.axera.reference(store) runs a store on the CPU."
            )
        return Layout.find(path, config)

    def _placed(self, sources: Sequence[ByteSource]) -> dict[str, str]:
        """Each file's path on the device, once it is there."""
        local = [source for source in sources if isinstance(source, FileSource)]
        paths = {source.name: source.name for source in sources if isinstance(source, FileSource | DeviceSource)}
        if distant := [source for source in sources if source.name not in paths]:
            raise ArgumentError(f"{distant[0].name} is on a server. Download its folder, and load that.")
        if self._link.target.login:
            paths |= {source.name: transfer.mirrored(self._first_info.folder, source.path) for source in local}
            self._send({paths[source.name]: source.path for source in local}, overwrite=True)
        return paths

    def unload(self) -> None:
        """Give back the device memory of every model that was run or loaded."""
        self._link.call("unload", handle=None)

    def close(self) -> None:
        """Unload everything and end the worker. Uploaded files stay."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        info = self._first_info
        return f"<Device: {info.chip or 'AXERA NPU'} at {info.target}{'' if self._link.alive else ', closed'}>"

    def _repr_html_(self) -> str:
        if self._link.alive:
            return self.info._repr_html_()
        note = html.banner("note", "Closed. Connect again with wb.axera.connect().")
        return html.page(self._first_info.chip or "AXERA NPU", f"at {self._first_info.target}", note)


class _DeviceRunner:
    """One language model in the worker. It keeps the device open, and is unloaded when nothing refers to it."""

    def __init__(self, device: Device, handle: int) -> None:
        self._device, self._handle = device, handle
        self._unload = weakref.finalize(self, device._link.tell, "unload", handle=handle)

    def stream(self, op: str, **arguments: Any) -> Generator[Event, None, None]:
        return self._device._link.stream(op, handle=self._handle, **arguments)

    def close(self) -> None:
        self._unload()


def _local(path: PathLike) -> Path:
    local = Path(os.path.abspath(os.path.expanduser(path)))
    if not local.exists():
        raise NotFoundError(f"{local} is not on this machine. For a file on the device, use device.path().")
    return local


def _arrays(inputs: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(inputs, Mapping):
        raise ArgumentError("Inputs are a mapping from name to array. device.describe(model) lists the names.")
    return {str(name): _array(name, value) for name, value in inputs.items()}


def _array(name: object, value: Any) -> Array:
    if hasattr(value, "detach"):  # NumPy cannot take a torch tensor that is bfloat16, on a GPU or part of a graph
        return open_store({"input": value})["input"].numpy()
    try:
        array = np.asarray(value)
    except WorkbenchError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        found = f"NumPy cannot make one of it ({error})"
    else:
        if array.dtype.name in wire.DTYPES:
            return array
        found = f"it is {value!r:.80}, of dtype {array.dtype}"
    raise ArgumentError(
        f"Input {name!r:.200} should be an array of real numbers, with rows of one length, but {found}. "
        "device.describe(model) gives the shapes that the model takes."
    )


def _described(table: StoredArray) -> Event:
    if not table.is_plain or table.dtype.name not in _TABLE_DTYPES:
        raise FormatError(
            f"{table.source.name} should hold little-endian floats of 16 bits or more in C order, as AXERA's own "
            "runtime demands too. Write it again with wb.axera.prepare."
        )
    return {"offset": table.offset, "shape": table.shape, "dtype": table.dtype.name}
