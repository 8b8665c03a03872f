"""pyaxengine, with its sharp edges covered."""

import contextlib
import importlib
import os
import re
import sys
import weakref
from collections import deque
from collections.abc import Mapping
from importlib import metadata
from itertools import count
from typing import Any

import numpy as np

from .files import stamp
from .graphs import Array, Group, Port, Refusal

CARD = "AXCLRTExecutionProvider"
_OLDEST = (0, 1, 3)  # 0.1.0 crashes in run(), and 0.1.2 gives wrong outputs on cards
_RECENT_MODELS = 8
_DRIVER_ADVICE = (
    "The driver did not start. Check that it is loaded, and that this user may open it; on a board that is root."
)
_LOAD_ADVICE = {
    "Unsupported data type": "pyaxengine takes 8, 16 and 32-bit integers, float32 and bfloat16, and bfloat16 only "
    "from SDK 2.18 on the AX650 and 3.12 on the AX620E.",
    "vnpu": "The NPU is split into virtual ones with fewer cores than this model needs. Stop the service that split "
    "it, or compile for fewer cores.",
    "Failed to initialize": _DRIVER_ADVICE,
    "model type": "The file is damaged, or is no compiled model for this chip.",
    "out of range": "Choose another card= in connect().",
    "": "The usual causes are too little free CMM (see device.info), a build for another chip, and an old SDK.",
}


class Session:
    """One model on the NPU. Its device memory is given back when the last user lets go of it."""

    def __init__(self, path: str, session: Any) -> None:
        self.name, self._session = os.path.basename(path), session
        self.release = weakref.finalize(self, _release, session)
        self.groups: list[Group] = []
        self._fed_as: list[dict[str, str]] = []
        for index in count():  # there is no public count of groups
            try:
                inputs, outputs = session.get_inputs(index), session.get_outputs(index)
            except (IndexError, ValueError):
                break
            first = self.groups[0] if index else Group({}, {})
            self.groups.append(Group(_ports(inputs, index, first.inputs), _ports(outputs, index, first.outputs)))
            self._fed_as.append(dict(zip(self.groups[-1].inputs, (node.name for node in inputs), strict=True)))

    def run(self, feed: Mapping[str, Array], group: int) -> dict[str, Array]:
        # Names are checked against group 0 whichever group runs, and those that the group lacks are ignored.
        arrays: dict[str, Array | None] = dict.fromkeys(self._fed_as[0])
        for name, real in self._fed_as[group].items():
            arrays[real] = np.asarray(feed[name], order="C")  # Fortran order would be copied raw
        try:
            results = self._session.run(None, arrays, shape_group=group)  # naming outputs can misorder them
        except (RuntimeError, ValueError, AssertionError) as error:
            raise Refusal("device", f"{self.name} failed in shape group {group}: {error}") from None
        return dict(zip(self.groups[group].outputs, results, strict=True))


def _ports(nodes: list[Any], group: int, plain: Mapping[str, Port]) -> dict[str, Port]:
    """A group's tensors under group 0's names, whether or not the runtime shows the file's suffixes."""
    ports = {}
    for node in nodes:
        bare = node.name.removesuffix(f"_{group}")
        name = bare if bare in plain and node.name not in plain else node.name
        ports[name] = Port(tuple(node.shape), np.dtype(node.dtype))
    return ports


def _release(session: Any) -> None:
    """pyaxengine has no close(), and on the chip it never frees a model's input and output buffers."""
    inner = getattr(session, "_sess", None)
    with contextlib.suppress(AttributeError, KeyError):  # cards have no such pools
        for pool in (inner._io_inputs_pool, inner._io_outputs_pool):  # type: ignore[union-attr]
            free = sys.modules["axengine._axe"].sys_lib.AX_SYS_MemFree
            while pool:
                physical, virtual = pool.pop()
                free(physical[0], virtual[0])
    if inner is not None and hasattr(inner, "_unload"):
        inner._unload()
        inner._unload = lambda: None  # its destructor would unload again


class Engine:
    """Opens each file once, however many users it has."""

    def __init__(self, card: int | None) -> None:
        try:
            self._axengine = importlib.import_module("axengine")
        except ImportError as error:
            raise Refusal(
                "device",
                f"{sys.executable} cannot import axengine: {error}. It needs AXERA's driver libraries and the wheel "
                "from github.com/AXERA-TECH/pyaxengine. If they are installed, name the interpreter with python=, or "
                'the libraries with env={"LD_LIBRARY_PATH": "/soc/lib"}. With no NPU, use wb.axera.reference(store).',
            ) from None
        except (RuntimeError, OSError) as error:
            raise Refusal("device", f"axengine could not start: {error} {_DRIVER_ADVICE}") from None
        self.version = _version()
        if self.version and tuple(map(int, re.findall(r"\d+", self.version)[:3])) < _OLDEST:
            raise Refusal(
                "device", f"pyaxengine {self.version} crashes or gives wrong outputs. Install 0.1.3 or later."
            )
        providers = self._axengine.get_available_providers()
        if card is not None and CARD not in providers:
            raise Refusal("argument", f"card={card} needs {CARD}, but there is only {providers[0]}. Leave card= out.")
        self.provider: str = providers[0] if card is None else CARD
        self.card = (card or 0) if self.provider == CARD else None
        self._open: weakref.WeakValueDictionary[tuple[Any, ...], Session] = weakref.WeakValueDictionary()
        self._recent: deque[Session] = deque(maxlen=_RECENT_MODELS)

    def open(self, path: str) -> Session:
        if not os.path.isfile(path):
            raise Refusal("missing", f"The device has no file {path}. Upload it first.")
        key = (path, *stamp(path))
        session = self._open.get(key)
        if session is None:
            options = None if self.card is None else [{"device_id": self.card}]
            try:  # only a str works on both the chip and cards
                loaded = self._axengine.InferenceSession(path, providers=self.provider, provider_options=options)
            except (RuntimeError, ValueError) as error:
                advice = next(advice for sign, advice in _LOAD_ADVICE.items() if sign in str(error))
                raise Refusal("device", f"{path} could not be loaded: {error} {advice}") from None
            session = self._open[key] = Session(path, loaded)
        return session

    def keep(self, path: str) -> Session:
        """`open`, for a model that nothing else holds: the last few stay loaded."""
        session = self.open(path)
        if session in self._recent:
            self._recent.remove(session)
        self._recent.append(session)
        return session

    def forget(self) -> None:
        self._recent.clear()

    def close(self) -> None:
        for session in list(self._open.values()):
            session.release()


def _version() -> str | None:
    try:
        return metadata.version("axengine")
    except metadata.PackageNotFoundError:
        return None
