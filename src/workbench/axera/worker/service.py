"""What the host can ask of the worker. Each request is a method that returns one event or yields several."""

import os
import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from . import facts, feeds, files
from .decoder import Decoder
from .engine import Engine
from .graphs import Array, Event, Refusal
from .inputs import FileTable, PerLayerInputs, TokenInputs


class Service:
    def __init__(self, folder: str, card: int | None) -> None:
        self._engine, self._receiver = Engine(card), files.Receiver(folder)
        self._decoders: dict[int, Decoder] = {}
        receiver = self._receiver
        methods: list[Any] = [self.info, self.resolve, self.describe, self.run, self.benchmark, self.load]
        methods += [self.generate, self.trace, self.unload, files.digest, files.entries, files.size, files.read]
        methods += [receiver.survey, receiver.note, receiver.begin, receiver.append, receiver.finish, receiver.abandon]
        self.requests = {method.__name__: method for method in methods}

    def close(self) -> None:
        self._receiver.abandon()
        self._engine.close()

    def abandon_upload(self) -> None:
        self._receiver.abandon()

    def info(self) -> Event:
        engine, folder = self._engine, self._receiver.folder
        known = {"provider": engine.provider, "card": engine.card, "axengine": engine.version, "folder": folder}
        return facts.gather(engine.card is not None) | known | {"disk_free": files.free_bytes(folder)}

    def resolve(self, path: str) -> Event:
        return {"path": os.path.abspath(os.path.expanduser(path))}

    def describe(self, path: str) -> Event:
        return {
            "rows": [
                [index, side, name, port.shape, port.dtype.name]
                for index, group in enumerate(self._engine.keep(path).groups)
                for side, ports in (("input", group.inputs), ("output", group.outputs))
                for name, port in ports.items()
            ]
        }

    def run(self, path: str, inputs: dict[str, Array], group: int | None) -> Event:
        session = self._engine.keep(path)
        group = feeds.group_for(session, inputs, group)
        return {"outputs": session.run(feeds.checked(session, inputs, group), group)}

    def benchmark(
        self, path: str, inputs: dict[str, Array] | None, group: int | None, runs: int, warmup: int
    ) -> Iterator[Event]:
        session = self._engine.keep(path)
        every = inputs is None and group is None
        for index in range(len(session.groups)) if every else [feeds.group_for(session, inputs or {}, group)]:
            zeros = {name: np.zeros(port.shape, port.dtype) for name, port in session.groups[index].inputs.items()}
            feed = zeros if inputs is None else feeds.checked(session, inputs, index)
            for run in range(warmup + runs):
                started = time.perf_counter()
                session.run(feed, index)
                yield {"group": index, "ms": 1000 * (time.perf_counter() - started), "warmup": run < warmup}

    def load(
        self, handle: int, models: list[str], tables: dict[str, Event], eps: float, **attention: list[int]
    ) -> Generator[Event, None, None]:
        """`models` is the layers, then the post model. An event follows each, and the last has the facts."""
        sessions = []
        for path in models:
            sessions.append(self._engine.open(path))
            yield {"loaded": os.path.getsize(path)}
        opened = {role: FileTable(**table) for role, table in tables.items()}
        embeddings = opened.pop("embeddings")
        inputs = TokenInputs(embeddings, embeddings.shape)
        if opened:
            projection, norm = opened["projection"].whole(), opened["norm"].whole()
            inputs = PerLayerInputs(embeddings, embeddings.shape, opened["table"], projection, norm, eps)
        self._decoders[handle] = Decoder(sessions[:-1], sessions[-1], inputs, **attention)
        yield {"facts": self._decoders[handle].facts()}

    def _decoder(self, handle: int) -> Decoder:
        if handle not in self._decoders:
            raise Refusal("argument", "This model was unloaded. Load it again with device.load(folder).")
        return self._decoders[handle]

    def generate(self, handle: int, **arguments: Any) -> Iterator[Event]:
        return self._decoder(handle).generate(**arguments)

    def trace(self, handle: int, **arguments: Any) -> Iterator[Event]:
        return self._decoder(handle).trace(**arguments)

    def unload(self, handle: int | None) -> Event:
        if handle is None:
            self._decoders.clear()
            self._engine.forget()
        else:
            self._decoders.pop(handle, None)
        return {}
