import csv
import subprocess
import sys
import types

import numpy as np
import psutil
import pytest

import workbench as wb
from tests import needs
from workbench.accelerators import reports, vendors

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in tools are shell scripts")
MIB = 1 << 20
TWO_GPUS = "0, Test GPU, 1000 MiB, 400 MiB, 5 %, 41\n1, Test GPU, 1000 MiB, 700 MiB, [N/A], 39\n"
METAX = "| 0   MXC500   | 0000:3b:00.2 | 0%  |\n| 30C   44W   | 618/32768 MiB |   |\n"
MTHREADS = "0    MTT S80   |00000000:01:00.0   |9%   17000MiB(16384MiB)\n     Physical  |16x(16x) |56C   YES\n"
AXCL = (
    "|    0  AX650N          V2.18.0 | 0001:81:00.0 |     181 MiB /      954 MiB |\n"
    "|   --   52C            -- / -- | 3%        7% |      22 MiB /     3072 MiB |\n"
)


@pytest.fixture(autouse=True)
def tool(tmp_path, monkeypatch):
    """A PATH with no vendor tools, and a way to put stand-ins there."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(vendors, "BOARD_FILES", tmp_path / "ax_proc")
    monkeypatch.setattr(vendors, "CARD_TOOLS", str(tmp_path))
    for name in ("ACCELERATOR", "CUDA_VISIBLE_DEVICES", "MACA_VISIBLE_DEVICES", "MUSA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def install(name, output="", script=""):
        (tmp_path / f"{name}.txt").write_text(output)
        (tmp_path / name).write_text(f'#!/bin/sh\n/bin/cat "$0.txt"\n{script}\n')
        (tmp_path / name).chmod(0o755)

    wb.accelerator("cpu", refresh=True)
    yield install
    wb.accelerator("cpu", refresh=True)


@pytest.mark.parametrize(
    ("sample", "vendor", "count", "last"),
    [
        ("nvidia-smi_query-csv_noheader_rtx4080s", "nvidia", 2, ("NVIDIA GeForce RTX 4080 SUPER", 16376, 13625, 39)),
        ("nvidia-smi_table_h200", "nvidia", 1, ("NVIDIA H200", 143771, 0, 28)),
        ("ixsmi_query-csv_noheader_mr", "iluvatar", 2, ("Iluvatar MR-V100", 32768, 27996, 36)),
        ("ixsmi_query-csv_header_bi-v100", "iluvatar", 4, ("Iluvatar BI-V100", 32768, -1, -1)),
        ("ixsmi_table_4.3.0_bi-v150_x2", "iluvatar", 2, ("Iluvatar BI-V150", 32768, 64, 39)),
        ("mx-smi_2.1.6_c550_x8", "metax", 8, ("MXC550", 65536, 810, 30)),
        ("mx-smi_2.1.9_virtual-function", "metax", 1, ("MXC500 VF", 32768, 618, -1)),
        ("mx-smi_2.2.9_c500_x8", "metax", 8, ("MetaX C500", 65536, 826, 36)),
        ("mx-smi_2.2.9_show-memory", "metax", 1, ("MXC500", 65536, 826, -1)),
        ("mthreads-gmi_1.14_s80", "mthreads", 1, ("MTT S80", 16384, 1339, 56)),
        ("mthreads-gmi_2.4.1_s5000_x8", "mthreads", 8, ("MTT S5000", 81920, 0, 49)),
    ],
)
def test_published_outputs(tool, sample, vendor, count, last):
    tool(sample.partition("_")[0], needs.sample(f"smi/{sample}.txt").read_text())
    found = wb.accelerator()
    assert (found.vendor, found.available, list(found.table.index)) == (vendor, True, list(range(count)))
    row = found.table.fillna(-1).iloc[-1]
    assert (row["name"], row["total_bytes"] // MIB, row["used_bytes"] // MIB, row["temperature"]) == last


@pytest.mark.parametrize("card", ["l40s", "h100-mig", "windows-rtx2080s"])
def test_our_query_answered_from_full_captures(card):
    text = needs.sample(f"smi/nvidia-smi_query-csv_all-fields_{card}.txt").read_text()
    header, row = csv.reader(text.splitlines(), skipinitialspace=True)
    cells = {name.partition(" ")[0]: cell for name, cell in zip(header, row, strict=True)}
    (found,) = reports.query_csv(", ".join(cells[field] for field in reports.QUERY_FIELDS))
    assert [found] == reports.query_csv(text)
    assert (found.name, f"{found.total_bytes // MIB} MiB") == (cells["name"], cells["memory.total"])
    assert (found.utilization is None) == ("mig" in card)


def test_a_card_that_reports_no_memory(tool):
    text = needs.sample("smi/nvidia-smi_query-csv_noheader_gb10.txt").read_text()
    tool("nvidia-smi", "name, memory.total [MiB], driver_version\n" + text)
    assert wb.accelerator().table["name"].tolist() == ["NVIDIA GB10"]
    assert "not known" in repr(wb.accelerator().fits({"w": np.ones(1)}))


def test_the_order_of_auto_and_the_cache(tool):
    assert "No accelerator was found" in wb.accelerator().reason
    outputs = {"axcl-smi": AXCL, "nvidia-smi": TWO_GPUS, "mthreads-gmi": MTHREADS, "ixsmi": TWO_GPUS, "mx-smi": METAX}
    seen = []
    for name, output in outputs.items():
        before = wb.accelerator()
        tool(name, output)
        assert wb.accelerator() is before
        seen.append(wb.accelerator(refresh=True).vendor)
    assert seen == ["axera", "nvidia", "mthreads", "iluvatar", "metax"]
    assert wb.accelerator("axera").table.loc[0].tolist() == ["AX650N", 3072 * MIB, 22 * MIB, 3050 * MIB, 7, 52, True]
    assert wb.accelerator("musa").table["free_bytes"].tolist() == [0]


def test_on_an_axera_board(tmp_path):
    (tmp_path / "ax_proc").mkdir()
    (tmp_path / "ax_proc/chip_type").write_text("AX650C_CHIP\n")
    (tmp_path / "ax_proc/mem_cmm_info").write_text(
        " total size=3145728KB(3072MB),used=18876KB(18MB + 444KB),remain=3126852KB"
    )
    assert wb.accelerator().table.loc[0, ["name", "free_bytes"]].tolist() == ["AX650C", 3126852 * 1024]


def test_an_axera_card_s_tool_is_found_off_the_path(tool, monkeypatch):
    tool("axcl-smi", AXCL)
    monkeypatch.setenv("PATH", "")
    assert "7%" in wb.accelerator("axera")._repr_html_()


ALIASES = {
    "nvidia": "cuda",
    "metax": "maca muxi mx",
    "iluvatar": "ix tianshu 天数",
    "mthreads": "musa moorethreads 摩尔线程",
}


@pytest.mark.parametrize("vendor", ALIASES)
def test_a_named_vendor_that_is_absent_is_never_the_cpu(vendor):
    for name in [vendor, *ALIASES[vendor].split()]:
        found = wb.accelerator(f" {name.upper()} ")
        assert (found.vendor, found.available, found.table.empty) == (vendor, False, True)
    ok, message = found.validate()
    assert not ok and "not on PATH" in message and "not on PATH" in found._repr_html_()


def test_the_argument_then_the_variable(tool, monkeypatch):
    tool("nvidia-smi", TWO_GPUS)
    monkeypatch.setenv("ACCELERATOR", "CPU")
    found = wb.accelerator()
    assert (found.vendor, found.runtime, found.device) == ("cpu",) * 3 and "forced by the ACCELERATOR" in found.reason
    assert wb.accelerator("auto").device == "cuda:0"
    assert found.validate()[0] and wb.accelerator("auto").validate()[0]
    with pytest.raises(ValueError, match="'tpu'.*auto, cpu, metax"):
        wb.accelerator("tpu")


def test_a_tool_that_fails_or_hangs_gives_a_reason(tool, tmp_path, monkeypatch):
    monkeypatch.setattr(vendors, "TOOL_SECONDS", 2)
    tool("nvidia-smi", "couldn't communicate with the <driver>", "exit 9")
    tool("ixsmi", script='/bin/sleep 600 & echo $! > "$0.pid"; wait')
    found = wb.accelerator()
    assert (
        found.vendor == "cpu" and "status 9: couldn't communicate" in found.reason and "did not answer" in found.reason
    )
    assert "<driver>" not in found._repr_html_()
    child = int((tmp_path / "ixsmi.pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_hidden_devices_and_fitting(tool, monkeypatch):
    tool("nvidia-smi", TWO_GPUS)

    def fit(mib):
        return wb.accelerator().fits({"w": np.broadcast_to(np.uint8(0), mib * MIB)})

    assert fit(600) and not fit(601) and "split over all" in fit(601)._repr_html_()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert fit(300) and not fit(301)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not wb.accelerator("cuda").available and "hides 2" in wb.accelerator("cuda").reason
    assert "Unset that variable" in wb.accelerator("cuda").validate()[1]


@pytest.mark.parametrize(
    ("usable", "said"), [(None, "not installed. Install a CUDA"), (False, "cannot use"), (True, "can use")]
)
def test_validate_probes_afresh_and_asks_torch(tool, monkeypatch, usable, said):
    stale = wb.accelerator("nvidia")
    tool("nvidia-smi", TWO_GPUS)
    torch = types.SimpleNamespace(__version__="9", cuda=types.SimpleNamespace(is_available=lambda: usable))
    monkeypatch.setitem(sys.modules, "torch", None if usable is None else torch)
    ok, message = stale.validate()
    assert ok == bool(usable) and said in message


def test_detection_does_not_import_torch(tool):
    tool("nvidia-smi", TWO_GPUS)
    code = "import sys, workbench as wb; print(wb.accelerator().vendor, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["nvidia", "False"]
