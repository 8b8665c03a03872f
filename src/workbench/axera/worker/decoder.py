"""The generation loop. It is the same for compiled layers in the worker and NumPy layers on the CPU."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .graphs import Array, Event, Graph, Refusal
from .inputs import TokenInputs
from .layers import Layer, Step
from .recurrent import RecurrentLayer, Snapshots, is_recurrent
from .sampling import Sampler

_SNAPSHOT_TOKENS = 32  # between snapshots, in a model that has no chunk


class Decoder:
    """Layers, the post model and the caches. `windows` and `owners` are each layer's reach and cache."""

    def __init__(
        self, graphs: Sequence[Graph], post: Graph, inputs: TokenInputs, windows: Sequence[int], owners: Sequence[int]
    ) -> None:
        self._post, self._inputs = post, inputs
        self._layers: list[Layer | RecurrentLayer] = []
        self._cached: dict[int, Layer] = {}
        for index, (graph, window, owner) in enumerate(zip(graphs, windows, owners, strict=True)):
            if is_recurrent(graph):
                self._layers.append(RecurrentLayer(graph, inputs.hidden))
            else:
                layer = Layer(graph, window, self._cached.get(owner), inputs.hidden, inputs.per_layer_size)
                self._layers.append(layer)
                self._cached[index] = layer
        self._snapshots = Snapshots([layer for layer in self._layers if isinstance(layer, RecurrentLayer)])
        self._check_post()
        self.context = min(layer.capacity(1) for layer in self._layers)
        self.chunk = max(set.intersection(*({slot.rows for slot in layer.slots} for layer in self._layers)))
        self._last_chunk_start = min(layer.capacity(self.chunk) for layer in self._layers)
        self._prompt: list[int] = []  # as much of the last prompt as the caches hold
        self._user = object()

    def _check_post(self) -> None:
        group = self._post.groups[0]
        found = {name: port.shape for name, port in (group.inputs | group.outputs).items()}
        wanted = {"input": (1, 1, self._inputs.hidden), "output": (1, 1, self._inputs.vocabulary)}
        if len(group.inputs) != 1 or any(found.get(name) != shape for name, shape in wanted.items()):
            raise Refusal(
                "protocol",
                f"{self._post.name} has {found}, but the embeddings call for {wanted}. Check that both come from the "
                "same model, and that it was built without --post_topk.",
            )

    def facts(self) -> Event:
        return {
            "layers": len(self._layers),
            "hidden_size": self._inputs.hidden,
            "vocabulary": self._inputs.vocabulary,
            "context": self.context,
            "chunk": self.chunk,
            "prefill": min(self._last_chunk_start + self.chunk, self.context) if self.chunk > 1 else 0,
        }

    def _begin(self, tokens: Sequence[int], start: int) -> None:
        """Take the caches over, keeping `start` positions, to run `tokens` after them."""
        if start + len(tokens) > self.context:
            raise Refusal(
                "context",
                f"The prompt has {start + len(tokens):,} tokens, but this model's context holds {self.context:,}. "
                "Shorten it, or build the model with a longer context.",
            )
        if outside := [token for token in tokens if not 0 <= token < self._inputs.vocabulary]:
            raise Refusal(
                "argument",
                f"Token {outside[0]} is outside this model's {self._inputs.vocabulary:,} embeddings. "
                "Check that the tokenizer is the model's own.",
            )
        self._user = object()
        del self._prompt[start:]
        self._snapshots.restore(start)
        for layer in self._cached.values():
            layer.cache.rewind(start)

    def _steps(self, start: int, end: int, chunked: bool = True) -> Iterator[Step]:
        """Whole chunks while a prefill group fits, and then one token at a time."""
        while start < end:
            rows = self.chunk if chunked and start <= self._last_chunk_start else 1
            step = Step(start, min(rows, end - start), rows)
            yield step
            start += step.count

    def _forward(self, step: Step, tokens: Sequence[int], forced: Array | None = None) -> list[Array]:
        """The rows that enter each layer, then those that leave the last. `forced` replaces what enters."""
        hidden, per_layer = self._inputs(tokens)
        states = [hidden]
        for index, layer in enumerate(self._layers):
            entering = states[-1] if forced is None else forced[index]
            states.append(layer.run(step, entering, None if per_layer is None else per_layer[:, index]))
        return states

    def _logits(self, row: Array) -> Array:
        port = self._post.groups[0].inputs["input"]
        logits = self._post.run({"input": row.astype(port.dtype).reshape(port.shape)}, 0)["output"].reshape(-1)
        return logits.astype(np.float32, copy=False)

    def generate(
        self, prompt: Sequence[int], max_new_tokens: int, stop: Sequence[int], sampling: dict[str, Any]
    ) -> Iterator[Event]:
        """An event for each step, with the `seconds` that it took: `read` so many prompt tokens, or a new `token`.

        The last event says why it ended.
        """
        events = self._generate(list(prompt), max_new_tokens, set(stop), Sampler(**sampling))
        started = time.perf_counter()
        for event in events:
            user = self._user
            yield event | {"seconds": time.perf_counter() - started}
            if user is not self._user and "end" not in event:
                raise Refusal("argument", "This model was given another prompt before it finished this one.")
            started = time.perf_counter()

    def _generate(self, tokens: list[int], most: int, stop: set[int], sampler: Sampler) -> Iterator[Event]:
        # Only whole chunks of the last prompt are reused, so that a result never depends on what ran before.
        same = [old == new for old, new in zip(self._prompt, tokens[:-1], strict=False)]
        kept = self._snapshots.latest([*same, False].index(False) // self.chunk * self.chunk)
        self._begin(tokens[kept:], kept)
        for step in self._steps(kept, len(tokens)):
            part = tokens[step.start : step.start + step.count]
            row = self._forward(step, part)[-1][-1]
            self._prompt += part
            if len(self._prompt) % (self.chunk if self.chunk > 1 else _SNAPSHOT_TOKENS) == 0:
                self._snapshots.save(len(self._prompt))
            yield {"read": len(self._prompt)}
        for remaining in reversed(range(most)):
            token = sampler(self._logits(row), tokens)
            tokens.append(token)
            full = len(tokens) > self.context
            end = "stop" if token in stop else "length" if not remaining else "context" if full else None
            if end:
                yield {"token": token, "end": end}
                return
            yield {"token": token}
            row = self._forward(Step(len(tokens) - 1, 1, 1), [token])[-1][0]

    def trace(
        self, tokens: Sequence[int], start: int, chunked: bool, states: bool = True, forced: Array | None = None
    ) -> Iterator[Event]:
        """Run `tokens` after the first `start` that were traced: an event for each step, then the last row's logits.

        With `states`, a step gives (layers + 1, tokens, hidden). `forced` has that shape too, and is fed to each
        layer and to the post model in place of what came before, so that each is judged alone.
        """
        self._begin(tokens, start)
        self._prompt.clear()
        for step in self._steps(start, start + len(tokens), chunked):
            rows = slice(step.start - start, step.start - start + step.count)
            found = self._forward(step, tokens[rows], None if forced is None else forced[:, rows])
            if states:
                stacked = np.stack([state.astype(np.float32) for state in found])
                yield {"states": stacked, "per_layer": self._inputs(tokens[rows])[1]}
            else:
                yield {}
        self._snapshots.save(start + len(tokens))
        yield {"logits": self._logits(found[-1][-1] if forced is None else forced[-1, -1])}
