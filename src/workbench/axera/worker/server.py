"""The worker's life: answer requests from standard input, and end when the host has gone."""

import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import IO

from . import wire
from .graphs import Event, Refusal
from .service import Service

_GRACE_SECONDS = 4.0  # for a request to end once the host has gone
_CLOSING_SECONDS = 30.0  # for the driver to take its memory back
_TICK_SECONDS = 0.2


class Server:
    """The main thread does the work. One more reads the link, and one ends a worker that is stuck or forgotten."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies
        self._waiting: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._cancelled: set[int] = set()
        self._service: Service | None = None
        self._heard, self._patience = time.monotonic(), 300.0
        self._ending = self._closing = False

    def serve(self) -> None:
        for name in ("SIGTERM", "SIGHUP"):  # device memory may outlive a process that does not give it back
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: self._end())
        for work in (self._listen, self._watch):
            threading.Thread(target=work, daemon=True).start()
        try:
            wire.write(self._replies, [wire.GREETING])
            while (request := self._waiting.get()) and not self._ending:
                self._answer(request)
        finally:
            self._ending = self._closing = True
            if self._service:
                self._service.close()

    def _end(self) -> None:
        self._ending = True
        self._waiting.put({})

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError, ValueError):
            while (message := wire.read(self._requests))["op"] != "quit":
                self._heard = time.monotonic()
                if message["op"] == "ping":
                    self._patience = message["patience"]
                elif message["op"] == "cancel":
                    self._cancelled.add(message["id"])
                else:
                    self._waiting.put(message)
        self._end()

    def _watch(self) -> None:
        # A cable that is pulled closes nothing, so silence also counts as the host having gone.
        while not self._ending and time.monotonic() - self._heard < self._patience:
            time.sleep(_TICK_SECONDS)
        self._end()
        time.sleep(_GRACE_SECONDS)
        if self._closing:
            time.sleep(_CLOSING_SECONDS)
        elif self._service:
            self._service.abandon_upload()
        os._exit(1)

    def _answer(self, request: Event) -> None:
        number = request["id"]
        last: Event = {}
        result: Event | Iterable[Event] = ()
        try:
            if self._service is None:
                self._service = Service(**request["arguments"])
            else:
                result = self._service.requests[request["op"]](**request["arguments"])
            if isinstance(result, dict):
                last = {"event": result}
            else:
                for event in result:
                    wire.write(self._replies, wire.encode({"id": number, "event": event}))
                    if self._ending or number in self._cancelled:
                        break
        except Refusal as error:
            last = {"error": [error.kind, str(error)]}
        except OSError as error:
            last = {"error": ["missing" if isinstance(error, FileNotFoundError) else "device", str(error)]}
        except Exception:
            last = {"error": ["device", f"The worker failed:\n{traceback.format_exc(limit=-3)}"]}
        self._cancelled.discard(number)
        if not self._ending:  # what was cut short must not look finished
            wire.write(self._replies, wire.encode({"id": number, "done": True, **last}))


def main(requests: IO[bytes]) -> None:
    # pyaxengine and the C libraries print to standard output, so the link moves off it first.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    faulthandler.enable(all_threads=False)
    with contextlib.suppress(BrokenPipeError):
        Server(requests, replies).serve()
