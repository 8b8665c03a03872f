"""`workbench axera selftest` on the stand-in, and on stand-ins that break each assumption in turn."""

import getpass
import json
import re
import shlex
from pathlib import Path

import pytest

import workbench as wb
from tests import needs
from tests.axera import standin
from tests.axera.axmodel_writer import layer_groups, write_axmodel, write_hollow_folder
from tests.axera.test_device import SMI
from workbench import cli
from workbench.axera.cpu.architecture import Architecture
from workbench.axera.selftest import checks
from workbench.axera.selftest.checks import selftest
from workbench.axera.selftest.privacy import Scrubber
from workbench.axera.selftest.report import ASSUMPTIONS, Status

ON_A_CARD = {"smi", "card", "card-gemma4"}


@pytest.fixture(autouse=True)
def sample(monkeypatch, tmp_path):
    """Where a board's own model would be."""
    monkeypatch.setattr(checks, "SAMPLE", str(path := tmp_path / "sample.axmodel"))
    return path


class Bench:
    """Makes stand-in devices, and models for them."""

    def __init__(self, request):
        self._fixture, self.folder = request.getfixturevalue, request.getfixturevalue("tmp_path")

    @property
    def board(self):
        return self._fixture("board")

    def local(self, **options):
        return self._fixture("connect_local")(**options)

    def card(self, text=SMI):
        (tool := self.folder / "axcl-smi").write_text(f"#!/bin/sh\nprintf %s '{text}'\n")
        tool.chmod(0o755)
        return self.local(cards=1, env={"PATH": str(self.folder)})

    def board_that_says(self, **files):
        device = self.local()
        for name, text in files.items():
            (self.folder / "npu0" / "proc" / name).write_text(text)
        return device

    def file(self, **program):
        return [standin.write_matmul(self.folder / "matmul.axmodel", heights=(2, 5), **program)]

    def source(self, name):
        return self._fixture("saved")[name][1] if name != "llama" else wb.example()

    def compiled(self, name, programs=None, **build):
        source = self.source(name)
        return [standin.compile_model(source, self.folder / name, programs=programs, **build), source]

    def recipe(self, name, layer, **changes):
        recipe, _ = Architecture(wb.open(self.source(name)).checkpoint).layers[layer]
        return {layer: {"recipe": recipe._replace(**changes)}}

    def misshapen(self):
        folder, _ = self.compiled("llama")
        groups = layer_groups(128, 64, per_layer=4)
        standin.write_program(folder / "llama_p8_l2_together.axmodel", "layer", groups)
        return [folder]


@pytest.fixture
def bench(request):
    return Bench(request)


def having(report, status):
    return {name for name, found in report.statuses.items() if found == status}


def test_the_manual_lists_exactly_these_assumptions():
    page = (Path(__file__).parents[2] / "docs" / "axera-device.md").read_text(encoding="utf-8")
    section = page.partition("These rest on reading alone")[2].partition("\n#")[0]
    rows = [line.replace("`", "").strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]
    assert rows == [[name, *assumption] for name, assumption in ASSUMPTIONS.items()]
    assert not re.search(r"^- ", section, re.M)  # nor any beside the table


def test_a_sound_board_passes_all_but_what_needs_a_card(bench):
    before = bench.board.unload() or bench.board.info.cmm_free_bytes
    report = selftest(bench.board, [bench.compiled(name) for name in ("gemma3", "gemma4", "qwen3.5")] + [bench.file()])
    assert having(report, "passed") == set(ASSUMPTIONS) - ON_A_CARD
    assert having(report, "unchecked") == ON_A_CARD
    assert "model 3 (qwen3_5), layer 0, group 0: K_cache bfloat16 (1, 3, 56)" in str(report)
    assert bench.board.info.cmm_free_bytes == before


def test_a_sound_card(bench):
    report = selftest(bench.card(), [bench.compiled("llama"), bench.compiled("gemma4")])
    assert having(report, "passed") >= ON_A_CARD and not having(report, "failed")
    assert {"proc", "memory"} <= having(report, "unchecked")  # its axcl-smi always prints the same


WRONG_HEADER = [({"x": ("float32", [2, 3])}, {"r": ("bfloat16", [2, 4])})]
GARBAGE = {"faulty_groups": [0, 1, 2, 3]}
# For each assumption: a device and a model that break it, what else must then fail, and what the report says.
BROKEN = {
    "proc": (lambda b: (b.board_that_says(version="Ax_Version\n"), b.file()), [], "version: Ax_Version"),
    "smi": (lambda b: (b.card("card 0: AX650N\nProcesses\n1 secret"), b.file()), [], "smi: card 0: AX650N"),
    "runs": (lambda b: (b.board, b.file(kind="fail")), [], "model 1: the file failed in shape group 0"),
    "headers": (lambda b: (b.board, b.file(header=WRONG_HEADER)), [], "only the driver has y float32 (4, 3)"),
    "memory": (lambda b: (b.local(env={"STANDIN_LEAKS": "1"}), b.file()), [], "came back"),
    "shapes": (lambda b: (b.board, b.misshapen()), [], "layer 2 takes"),
    "prefill": (lambda b: (b.board, b.compiled("llama", {4: {"faulty_groups": [2]}})[:1]), [], "above 10%: 4."),
    "state": (lambda b: (b.board, b.compiled("qwen3.5", {1: {"ignores_mask": True}})[:1]), [], "above 10%: 1."),
    "accuracy": (lambda b: (b.board, b.compiled("llama", {3: GARBAGE})), [], "first bad stage is layer 3"),
    "shared-cache": (
        lambda b: (b.board, b.compiled("gemma4", {5: {"own_tokens_first": True}})),
        ["accuracy", "prefill"],
        "layer 3, layer 4, layer 5",
    ),
    "embedding-scale": (
        lambda b: (b.board, b.compiled("gemma3", b.recipe("gemma3", 0, input_scale=1.0))),
        ["accuracy"],
        "error in layer 0",
    ),
    "card": (lambda b: (b.card(), b.compiled("llama", {1: GARBAGE})), ["accuracy"], "stage is layer 1"),
    "card-gemma4": (lambda b: (b.card(), b.compiled("gemma4", {1: GARBAGE})), ["accuracy"], "stage is layer 1"),
}


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_each_check_can_fail(bench, name):
    make, others, text = BROKEN[name]
    device, model = make(bench)
    report = selftest(device, [model])
    assert having(report, "failed") == {name, *others}
    assert text in " ".join(result.detail for result in report.results_of(name))
    assert "secret" not in str(report)


@pytest.mark.parametrize("group", [0, 2])
def test_a_group_that_drops_the_state_is_found(bench, group):
    report = selftest(bench.board, [bench.compiled("qwen3.5", {0: {"stateless_groups": [group]}})[:1]])
    assert having(report, "failed") == {"state"}


def test_what_could_not_be_checked_never_passes(bench):
    assert having(selftest(bench.board), "passed") == {"proc"}
    decode_only = bench.compiled("llama", histories=())[:1]
    assert having(selftest(bench.board, [decode_only]), "passed") == {"proc", "runs", "headers", "memory", "shapes"}


def test_an_error_that_all_layers_share_decides_nothing(bench):
    programs = {layer: bench.recipe("gemma3", layer, norm_offset=1.05)[layer] for layer in range(3)}
    statuses = selftest(bench.board, [bench.compiled("gemma3", programs)]).statuses
    assert statuses["accuracy"] == statuses["embedding-scale"] == Status.UNCHECKED


def test_a_crash_still_gives_a_report(bench):
    report = selftest(bench.local(), [bench.file(kind="crash"), bench.compiled("llama")])
    assert having(report, "failed") == {"runs"} and len(report.results_of("runs")) == 1
    assert having(report, "passed") == {"proc", "headers", "memory"}
    assert "The worker ended before this" in report.results_of("accuracy")[0].detail


def test_models_that_are_on_the_device(bench, sample):
    standin.write_matmul(sample)
    device = bench.local()
    assert having(selftest(device), "passed") == {"proc", "runs", "headers", "memory"}
    folder, source = bench.compiled("llama")
    assert {"shapes", "accuracy"} <= having(selftest(device, [(device.path(folder), source)]), "passed")


def test_a_report_names_no_user_host_or_path(bench, sshd):
    (home := bench.folder / "home" / "Jane Doe").mkdir(parents=True)
    unloadable = write_axmodel(home / "janes project.axmodel", WRONG_HEADER)
    failing = standin.write_matmul(home / "acme-detector.axmodel", kind="fail")
    text = str(selftest(bench.board, [[unloadable], [failing]]))
    assert "model 1: the file could not be loaded" in text and "model 2: the file failed" in text
    for private in ("Jane", "Doe", "jane", "project", "acme", "127.0.0.1", "pytest", f"{getpass.getuser()}@"):
        assert private not in text


@pytest.mark.parametrize(
    ("said", "sent"),
    [
        ("[Errno 13] Permission denied: '/home/bob/x y'", "[Errno 13] Permission denied: '<path> y'"),
        ("The link to ssh://Ann@Lab-7:22 dropped. Its last output:\n  10.0.0.7", "The link to the device dropped."),
        ("ann is on lab-7, and planning", "<hidden> is on <hidden>, and planning"),
        ("user carol, in /home/carol/up loads/a.bin.", "user <hidden>, in <path>."),
        (r"C:\Users\dave\m.axmodel and ~/dave", "<path> and <path>"),
        ("hf_" + "a1" * 17 + " or swordfish", "<hidden> or <hidden>"),
        ("22 MiB / 3072 MiB, 3 tokens/s \x1b[0m", r"22 MiB / 3072 MiB, 3 tokens/s \x1b[0m"),
    ],
)
def test_scrubbing(said, sent):
    info = type("Info", (), {"target": "ssh://Ann@Lab-7:22", "folder": "/home/carol/up loads"})
    assert Scrubber(info, ["swordfish", "1"])(said) == sent


def test_the_command_over_ssh(sshd, bench, capsys):
    env = standin.install(bench.folder / "npu")
    python = needs.setting("WORKBENCH_WORKER_PYTHON", "a Python 3.10 with only NumPy and ml_dtypes")
    words = [f"--env={name}={value}" for name, value in env.items()] + ["--ssh-options", shlex.join(sshd.options)]
    words += ["--python", python, "--folder", str(bench.folder / "uploads"), "--model", str(bench.file()[0])]
    assert cli.main(["axera", "selftest", sshd.target, *words]) == 0
    assert "4 passed" in capsys.readouterr().out


def test_the_command(bench, capsys):
    env = [word for item in standin.install(bench.folder / "npu").items() for word in ("--env", "=".join(item))]

    wb.example().save(tiny := f"{bench.folder}/tiny/")

    def run(*words):
        status = cli.main(["axera", "selftest", "local", *env, *map(str, words)])
        return status, *capsys.readouterr()

    status, text, _ = run("--model", f"device:{bench.file()[0]}")
    assert status == 0
    assert text.endswith("4 passed, 9 unchecked, 0 failed. This run confirms nothing that is unchecked.\n")
    status, text, _ = run("--json", "--model", *bench.file(kind="fail"))
    assert status == 1
    assert [check["check"] for check in json.loads(text)["checks"] if check["status"] == "failed"] == ["runs"]
    for words, message in [
        (["--model", bench.folder / "absent"], "absent"),
        (["--model", *bench.file(), "source"], "Only a runtime folder"),
        (["--model", write_hollow_folder(bench.folder / "other"), tiny], "Give the model that it was"),
        (["--model", "a", "b", "c"], "at most one source"),
        (["--python", bench.folder / "absent"], "python= is --python"),
        (["--env", "X"], "NAME=VALUE"),
    ]:
        status, text, error = run(*words)
        assert (status, text) == (2, "") and message in error
