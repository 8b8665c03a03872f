"""Numba's disk cache follows the content of a kernel's helpers."""

import importlib
import linecache
import os
import sys

import pytest

from workbench.core import kernel_cache

FILES = {
    "__init__": "",
    "settings": "OFFSET = 100\n\ndef describe():\n    return 'plain Python'\n",
    "inner": "from workbench.core.simd import kernel\n\n@kernel\ndef scale(x):\n    return x * 2\n",
    "outer": (
        "from workbench.core.simd import kernel\nfrom toy_kernels import inner\n\n"
        "@kernel\ndef helper(x):\n    return inner.scale(x) + 1\n"
    ),
    "main": (
        "from workbench.core.simd import kernel\nfrom toy_kernels.outer import helper\n"
        "from toy_kernels.settings import OFFSET, describe\n\n"
        "@kernel\ndef compute(x):\n    return helper(x) + OFFSET\n"
    ),
    "unrelated": "from workbench.core.simd import kernel\n\n@kernel\ndef other(x):\n    return x * 7\n",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "toy_kernels"
    folder.mkdir()
    for name, text in FILES.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield folder
    forget_package()


def forget_package():
    for name in [name for name in sys.modules if name.startswith("toy_kernels")]:
        del sys.modules[name]
    kernel_cache._source_hash.cache_clear()
    linecache.clearcache()


def run_afresh():
    """The kernel's result, and whether it came from the disk, as a new process would see them."""
    forget_package()
    importlib.import_module("toy_kernels.unrelated")
    compute = importlib.import_module("toy_kernels.main").compute
    return compute(10), bool(compute.stats.cache_hits)


def edit(path, old, new):
    """Change the content, and keep the time of the last change."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_changed_plain_function_that_another_file_compiles_recompiles_the_kernel(package):
    (package / "plain.py").write_text("def double(x):\n    return x * 2\n")
    edit(package / "inner.py", "@kernel\ndef scale(x):\n    return x * 2", "scale = kernel(plain.double)")
    edit(package / "inner.py", "import kernel", "import kernel\nfrom toy_kernels import plain")
    assert run_afresh() == (121, False)
    edit(package / "plain.py", "x * 2", "x * 3")
    assert run_afresh() == (131, False)


def test_a_changed_helper_or_constant_recompiles_the_kernel(package):
    assert run_afresh() == (121, False)
    edit(package / "inner.py", "x * 2", "x * 3")
    assert run_afresh() == (131, False)
    edit(package / "settings.py", "100", "200")
    assert run_afresh() == (231, False)
    assert run_afresh() == (231, True)


def test_other_edits_keep_the_cache(package):
    assert run_afresh() == (121, False)
    edit(package / "unrelated.py", "x * 7", "x * 8")
    edit(package / "settings.py", "plain Python", "still plain Python")
    for path in package.glob("*.py"):
        os.utime(path, (1e9, 1e9))
    assert run_afresh() == (121, True)
