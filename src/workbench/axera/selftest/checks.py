"""The checks themselves. Each says what it saw, and passes only on evidence."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import numpy as np

from workbench.axera.comparison import Comparison, compare
from workbench.axera.cpu.reference import reference
from workbench.axera.device.device import Device
from workbench.axera.device.transfer import DevicePath
from workbench.axera.errors import DeviceError, ProtocolError
from workbench.axera.language_model import LanguageModel
from workbench.axera.layout import Layout
from workbench.axera.model import CompiledModel
from workbench.axera.runtime.check import state_bytes
from workbench.axera.selftest.chunking import chunking_errors
from workbench.axera.selftest.privacy import Scrubber
from workbench.axera.selftest.report import Report, Result, Status
from workbench.axera.selftest.subjects import ONLY_FILE, SAMPLE, Subject, has_file
from workbench.core.progress import Progress
from workbench.core.text import byte_size, plural, shape_text, some
from workbench.tokens.vocabulary import Tokenizer

FAILED, UNCHECKED, PASSED = Status
_TEXT = (
    "The river rises in the hills, crosses the plain and reaches the sea near a small town with an old stone bridge."
)
_DECODED_TOKENS = 4
_UNCHUNKED_PROMPT = 12
_CHUNKING_TOLERANCE = 0.1  # a rule of thumb: two groups of one layer need not round alike
_MEMORY_TRIES = 3  # another program may take memory meanwhile, but hardly each time
_RUNS = 5
_QUOTED_LINES = 6


def selftest(device: Device, models: Iterable[Sequence[Any]] = (), private: Iterable[str] = ()) -> Report:
    """Each of `models` is an .axmodel or a runtime folder, and then perhaps its source. The device is left empty."""
    given = list(models) or ([(DevicePath(SAMPLE),)] if has_file(device, SAMPLE) else [])
    subjects = [Subject.find(device, number, *model) for number, model in enumerate(given, 1)]
    test = _SelfTest(device, private)
    test.device_text()
    for subject in subjects:
        test.model(subject)
        if test.report.was_cut_short:
            break
    return test.report


class _SelfTest:
    def __init__(self, device: Device, private: Iterable[str]) -> None:
        self._device, self._info = device, device.info
        self._scrub = Scrubber(self._info, private)
        self._label = ""
        info = self._info
        facts = {"chip": info.chip, "SDK": info.sdk, "provider": info.provider, "pyaxengine": info.axengine}
        facts["Python on the device"] = info.python
        self.report = Report({label: self._scrub(value or "unknown") for label, value in facts.items()})

    def _record(self, check: str, status: Status, detail: str) -> None:
        self.report.results.append(Result(check, status, f"{self._label}: {detail}" if self._label else detail))

    @contextmanager
    def _running(self) -> Iterator[None]:
        """A failure of the device ends this block, and counts against `runs`."""
        try:
            yield
        except DeviceError as error:
            if not self.report.was_cut_short:
                self._record("runs", FAILED, self._scrub(str(error)))
            self.report.was_cut_short = not self._device._link.alive

    def device_text(self) -> None:
        info, check = self._info, "smi" if self._info.is_card else "proc"
        total, free = info.cmm_total_bytes, info.cmm_free_bytes
        has_memory = total and free is not None and 0 <= free <= total
        found = {"the chip": info.chip, "the SDK": info.sdk, "the CMM": has_memory}
        if not (lacking := [name for name, value in found.items() if not value]):
            self._record(check, PASSED, f"{byte_size(free or 0)} of {byte_size(total or 0)} is free.")
            return
        self._record(check, FAILED, f"Could not read {some(lacking)}.")
        said = self._device._link.call("info")
        for name in ["smi"] if info.is_card else ["chip_type", "version", "mem_cmm_info"]:
            # What lies between or after these lines names other programs.
            lines = [line for line in said[name].partition("Processes")[0].splitlines() if any(map(str.isalnum, line))]
            for line in (lines[-1:] if name == "mem_cmm_info" else lines[:_QUOTED_LINES]) or ["(nothing)"]:
                self._record(check, FAILED, f"{name}: {self._scrub(' '.join(line.split()))}")

    def model(self, subject: Subject) -> None:
        self._label, paths = subject.label, subject.place(self._device)
        for name, path in paths.items():
            for folder in map(os.path.dirname, (path, subject.models[name].source.name)):
                self._scrub.hide_folder(folder)
            for text in (path, os.path.basename(path)):
                self._scrub.replace(text, name)
        first = next(iter(subject.models.values()))
        made = f"for {first.chip or 'an unknown chip'} by Pulsar2 {self._scrub(first.compiler or '(unknown)')}"
        self.report.facts[subject.label] = f"{plural(len(paths), 'file')} compiled {made}"
        with self._running():
            self._headers(subject.models, paths)
            self._memory(next(iter(paths.values())))
            if subject.layout is None:
                self._single_model(paths[ONLY_FILE])
            else:
                self._language_model(subject, subject.layout)
        with self._running():
            self._device.unload()

    def _headers(self, models: Mapping[str, CompiledModel], paths: Mapping[str, DevicePath]) -> None:
        differing, shown = {}, []
        with Progress("Reading shapes", len(models), "file") as progress:
            for name, model in models.items():
                reported = list(self._device.describe(paths[name]).itertuples(index=False, name=None))
                stated = {(*port[:-1], port.dtype.name) for port in model.build.ports}
                if only_one := stated ^ set(reported):
                    group, _, port, shape, dtype = first = min(only_one)
                    where = "the file" if first in stated else "the driver"
                    differing[name] = f"only {where} has {port} {dtype} {shape_text(shape)} in group {group}"
                if reported not in shown:
                    shown.append(reported)
                    self._note_shapes(name, reported)
                progress.advance(1)
        if differing:
            why = self._scrub(next(iter(differing.values())))
            self._record("headers", FAILED, f"They differ in {some(differing)}. In the first, {why}.")
        else:
            self._record("headers", PASSED, f"They agree in {plural(len(models), 'file')}.")

    def _note_shapes(self, name: str, ports: Sequence[tuple[Any, ...]]) -> None:
        """The first two groups and the last show how a layer is built."""
        last, owner = ports[-1][0], self._label if name == ONLY_FILE else f"{self._label}, {name}"
        for group in sorted({0, min(1, last), last}):
            listed = [f"{port} {dtype} {shape_text(shape)}" for at, _, port, shape, dtype in ports if at == group]
            self.report.measured.append(f"{owner}, group {group}: {self._scrub('; '.join(listed))}")

    def _memory(self, path: DevicePath) -> None:
        for _ in range(_MEMORY_TRIES):
            taken, returned = self._load_and_free(path)
            if returned >= taken:
                break
        if taken <= 0:
            self._record("memory", UNCHECKED, "The device showed no change in its free CMM when a file was loaded.")
        else:
            back = f"A file took {byte_size(taken)}, and {byte_size(max(returned, 0))} came back."
            self._record("memory", PASSED if returned >= taken else FAILED, back)

    def _load_and_free(self, path: DevicePath) -> tuple[int, int]:
        """The bytes of CMM that loading takes and that unloading returns; 0 where the device does not say."""
        device = self._device
        device.unload()
        before = device.info.cmm_free_bytes
        device.describe(path)
        loaded = device.info.cmm_free_bytes
        device.unload()
        after = device.info.cmm_free_bytes
        return (0, 0) if before is None or loaded is None or after is None else (before - loaded, after - loaded)

    def _single_model(self, path: DevicePath) -> None:
        times = self._device.benchmark(path, runs=_RUNS, warmup=1)["median_ms"]
        self._record("runs", PASSED, f"{plural(len(times), 'shape group')} ran on zeros.")
        self.report.measured.append(f"{self._label}: {some((f'{ms:.2f} ms' for ms in times), 20)} a run")

    def _language_model(self, subject: Subject, layout: Layout) -> None:
        try:
            model = self._device.load(subject.compiled, allow_card=True)
        except ProtocolError as error:
            self._record("shapes", FAILED, self._scrub(str(error)))
            return
        with model:
            self._record("shapes", PASSED, f"The loop took all {plural(model.layers, 'layer')} and the post model.")
            prompt, after = _tokens(model, model.tokenizer)
            with self._running():
                answer = model.generate(prompt, _DECODED_TOKENS, stop=())
                self._record("runs", PASSED, f"It read {plural(len(prompt), 'token')} and gave {len(answer.tokens)}.")
                speed = (
                    f"{answer.time_to_first_token:.2f} s to the first token, {answer.tokens_per_second:.1f} tokens/s"
                )
                self.report.measured.append(f"{self._label}: {speed}")
            if model.chunk > 1:
                with self._running():
                    self._chunking(subject, model, prompt, after)
            if subject.source is not None and not self.report.was_cut_short:
                self._against_source(subject, layout, model)

    def _chunking(self, subject: Subject, model: LanguageModel, prompt: list[int], after: list[int]) -> None:
        errors = chunking_errors(model, prompt, after)
        recurrent = [bool(state_bytes(subject.models[f"layer {index}"])) for index in range(model.layers)]
        for check, is_recurrent in (("prefill", False), ("state", True)):
            if layers := [index for index in range(model.layers) if recurrent[index] == is_recurrent]:
                bad = [index for index in layers if errors[index] > _CHUNKING_TOLERANCE]
                chunks = plural(-(-len(prompt) // model.chunk), "chunk")
                worst = f"Over {chunks}, {plural(len(layers), 'layer')} differed by up to {errors[layers].max():.1%}."
                above = f" Layers above {_CHUNKING_TOLERANCE:.0%}: {some(bad, 40)}." if bad else ""
                self._record(check, FAILED if bad else PASSED, worst + above)

    def _against_source(self, subject: Subject, layout: Layout, model: LanguageModel) -> None:
        context = 2 * (model.chunk + _UNCHUNKED_PROMPT)
        with reference(subject.source, chunk=model.chunk, context=context) as baseline:
            comparison = compare(baseline, model, _tokens(model, baseline.tokenizer or model.tokenizer)[0])
        checks = ["accuracy"]
        if self._info.is_card:
            checks.append("card-gemma4" if layout.is_gemma4 or layout.per_layer_size else "card")
        for check in checks:
            self._record(check, _status(comparison, comparison.table.index), comparison.verdict)

        if sharing := [index for index, recipe in enumerate(subject.recipes) if recipe.shares_cache]:
            self._layers("shared-cache", comparison, sharing)
        if subject.recipes[0].input_scale != 1:
            self._layers("embedding-scale", comparison, [0])

    def _layers(self, check: str, comparison: Comparison, layers: Sequence[int]) -> None:
        stages = [f"layer {index}" for index in layers]
        worst = np.nanmax(comparison.table.loc[stages, ["prefill", "decode"]].to_numpy())
        detail = f"The largest own error in {some(stages, 3)} is {worst:.2%} (tolerance {comparison.tolerance:.2%})."
        if (status := _status(comparison, stages)) is UNCHECKED:
            detail += " The error that all layers share could hide a fault."
        self._record(check, status, detail)


def _status(comparison: Comparison, stages: Iterable[str]) -> Status:
    if comparison.table["bad"][list(stages)].any():
        return FAILED
    return UNCHECKED if comparison.has_shared_error else PASSED


def _tokens(model: LanguageModel, tokenizer: Tokenizer | None) -> tuple[list[int], list[int]]:
    """A prompt of a whole chunk and a padded one, as far as the build goes, and tokens to decode after it."""
    length = model.chunk + model.chunk // 2 if model.chunk > 1 else _UNCHUNKED_PROMPT
    if model.chunk > 1 and length > min(model.table["value"]["prefill"], model.context - _DECODED_TOKENS):
        length = model.chunk // 2
    length = max(min(length, model.context - _DECODED_TOKENS), 1)
    known = tokenizer.encode(_TEXT, add_special_tokens=True) if tokenizer else range(1, model.vocabulary, 7)
    tokens = list(islice(cycle(known), length + _DECODED_TOKENS))
    return tokens[:length], tokens[length:]
