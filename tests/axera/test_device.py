"""Running models on a device, through the real worker."""

import ast
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.axera import standin
from workbench.axera import worker

X, Y = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(12, dtype=np.float32).reshape(4, 3)
SMI = """\
| AXCL-SMI  V2.18.0                                                              Driver  V2.18.1 |
|    0  AX650N                    V2.18.0 | 0001:81:00.0 |                181 MiB /      954 MiB |
|   --   52C                      -- / -- | 3%        0% |                 22 MiB /     3072 MiB |
|    1  AX8850                    V2.18.0 | 0001:82:00.0 |                181 MiB /      954 MiB |
|   --   52C                      -- / -- | 3%        0% |                 40 MiB /     7040 MiB |
"""


@pytest.fixture
def matmul(tmp_path):
    return standin.write_matmul(tmp_path / "matmul.axmodel", heights=(2, 5))


def test_facts(board):
    info = board.info
    assert (info.chip, info.family, info.sdk, info.is_card) == ("AX650N", "AX650", "V3.6.2_20250603154858", False)
    assert info.cmm_free_bytes <= info.cmm_total_bytes == 3 << 30
    assert info.disk_free_bytes > 0 and info.axengine == "0.1.3"
    assert info.table.loc["python", "value"].startswith("3.10.")
    assert "3.22 GB" in board._repr_html_() and "AX650N" in repr(board)


def test_a_driver_that_does_not_start(tmp_path):
    (tmp_path / "axengine.py").write_text('raise RuntimeError("Failed to initialize ax sys.")')
    with pytest.raises(wb.axera.DeviceError, match=r"^axengine could not start: Failed to initialize.*root\.$"):
        wb.axera.connect("local", env={"PYTHONPATH": tmp_path})


def test_the_worker_needs_only_three_packages():
    imported = set()
    for path in Path(worker.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add(str(node.module).partition(".")[0])
    assert imported - sys.stdlib_module_names == {"numpy", "ml_dtypes"}  # axengine is imported by name
    assert not imported & {"pickle", "marshal", "socket"}


def test_run_whatever_the_order_of_memory(board, matmul):
    for x, y in (
        (X, Y),
        (np.asfortranarray(X), Y.T.copy().T),
        (np.repeat(X, 2, axis=1)[:, ::2], Y.astype(">f4")),
        (X.tolist(), Y.astype(ml_dtypes.bfloat16)),
        (X.astype(int), wb.open({"y": Y})["y"]),
    ):
        outputs = board.run(matmul, {"y": y, "x": x})
        np.testing.assert_array_equal(outputs["r"], X @ Y.T, strict=True)
        assert outputs["total"].item() == (X @ Y.T).sum()
    assert "Using provider" in board.log and "past Python" in board.log


def test_the_group_follows_from_the_shapes(board, matmul):
    assert board.run(matmul, {"x": np.ones((5, 3)), "y": Y})["r"].shape == (5, 4)
    described = board.describe(matmul).query("name == 'x'")
    assert described[["group", "shape"]].to_numpy().tolist() == [[0, (2, 3)], [1, (5, 3)]]
    for group in (-1, 2):
        with pytest.raises(ValueError, match="groups 0 to 1"):
            board.run(matmul, {"x": X, "y": Y}, group=group)


@pytest.mark.parametrize(
    ("dtype", "inputs", "message"),
    [
        ("float32", {"x": X}, "'y' is missing"),
        ("float32", {"x": X, "y": Y, "z": Y}, "'z' is not one of them"),
        ("float32", {"x": X.T, "y": Y}, r"takes 'x' float32 \(2, 3\).*'x' has shape \(3, 2\)"),
        ("float32", {"x": X.astype(float) * 1e300, "y": Y}, "cannot hold"),
        ("float32", {"x": X * 1j, "y": Y}, "Input 'x' should be an array of real numbers"),
        ("float32", {"x": X, "y": [[1, 2, 3], [4]]}, "Input 'y' .* rows of one length"),
        ("float32", [X, Y], "mapping"),
        ("int8", {"x": X + 0.5, "y": Y}, "cannot hold its float32 value 0.5"),
        ("int8", {"x": X.astype(int) * 100, "y": Y}, "cannot hold its int64 value 200"),
        ("bfloat16", {"x": X.astype(np.uint16), "y": Y}, "bit patterns"),
    ],
)
def test_inputs_are_checked_first(board, tmp_path, dtype, inputs, message):
    with pytest.raises(ValueError, match=message) as caught:
        board.run(standin.write_matmul(tmp_path / "model.axmodel", dtype=dtype), inputs)
    assert isinstance(caught.value, wb.WorkbenchError)


def test_failures_leave_the_worker_running(board, matmul, tmp_path):
    (tmp_path / "junk.axmodel").write_bytes(b"junk")
    for model, message in (
        (tmp_path / "junk.axmodel", "no compiled model"),
        (standin.write_matmul(tmp_path / "half.axmodel", dtype="float16"), "pyaxengine takes"),
        (standin.write_matmul(tmp_path / "fails.axmodel", "fail"), "fails.axmodel failed in shape group 0"),
        (tmp_path / "absent.axmodel", "not on this machine"),
        (board.path(tmp_path / "absent.axmodel"), "The device has no file"),
        (tmp_path, "device.load"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            board.run(model, {"x": X, "y": Y})
    assert board.run(matmul, {"x": X, "y": Y})["r"].shape == (2, 4)


def test_a_recompiled_model_is_loaded_again(board, matmul):
    board.run(matmul, {"x": X, "y": Y})
    standin.write_matmul(matmul, heights=(1, 5))
    assert board.run(matmul, {"x": X[:1], "y": Y})["r"].shape == (1, 4)


def test_benchmark(board, tmp_path):
    slow = standin.write_matmul(tmp_path / "slow.axmodel", heights=(2, 5), seconds=0.002)
    table = board.benchmark(slow, runs=4, warmup=1)
    assert table["runs"].to_dict() == {0: 4, 1: 4}
    assert ((table["min_ms"] >= 2) & (table["min_ms"] <= table["median_ms"])).all()
    assert board.benchmark(slow, {"x": np.ones((5, 3)), "y": Y}, runs=1).index.tolist() == [1]


def test_device_memory_is_given_back(connect_local, matmul, tmp_path):
    device = connect_local()
    runtime = standin.compile_model(wb.example(), tmp_path / "runtime")

    def used():
        info = device.info
        return info.cmm_total_bytes - info.cmm_free_bytes

    model = device.load(runtime)
    once = used()
    model = device.load(runtime)  # the cell is run again
    assert used() == once > 0
    assert len(model.generate([5], 2).tokens) == 2
    del model
    assert used() == 0
    model = device.load(runtime)
    device.run(matmul, {"x": X, "y": Y})
    device.unload()
    assert used() == 0
    with pytest.raises(wb.WorkbenchError, match="unloaded"):
        model.generate([5], 2)
    model = device.load(runtime)
    device.close()
    assert "used=0KB" in (tmp_path / "npu0" / "proc" / "mem_cmm_info").read_text()


def test_too_little_cmm_leaves_none_taken(connect_local, tmp_path):
    device = connect_local(cmm_kb=1000)
    with pytest.raises(wb.axera.DeviceError, match="l2_together.axmodel could not be loaded.*too little free CMM"):
        device.load(standin.compile_model(wb.example(), tmp_path / "runtime"))
    assert device.info.cmm_free_bytes == 1000 << 10


def test_a_card(connect_local, matmul, tmp_path):
    (tool := tmp_path / "axcl-smi").write_text(f"#!/bin/sh\nprintf %s '{SMI}'\n")
    tool.chmod(0o755)
    device = connect_local(card=1, cards=2, env={"PATH": str(tmp_path)})
    info = device.info
    assert (info.chip, info.family, info.sdk, info.cmm_free_bytes) == ("AX8850", "AX650", "V2.18.1", 7000 << 20)
    np.testing.assert_array_equal(device.run(matmul, {"x": X, "y": Y})["r"], X @ Y.T)
    device.close()
    assert "On card 1" in device.log


def test_what_cannot_start_says_why(connect_local, tmp_path):
    with pytest.raises(wb.axera.DeviceError, match="0.1.2.*Install 0.1.3"):
        connect_local(version="0.1.2")
    with pytest.raises(ValueError, match="Leave card= out"):
        connect_local(card=0)
    (tmp_path / "axengine.py").write_text("raise ImportError('No providers found')")
    with pytest.raises(wb.axera.DeviceError, match="No providers found.*wb.axera.reference"):
        connect_local(env={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(wb.axera.DeviceError, match="Cannot start .*python="):
        wb.axera.connect(python=tmp_path / "absent")
