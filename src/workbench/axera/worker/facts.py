"""What the device says about itself, as text. The host makes sense of it."""

import os
import platform
import shutil
import subprocess

from .graphs import Event

PROC = "/proc/ax_proc"
_SMI_SECONDS = 20


def _text(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _smi() -> str:
    # The installer puts the tool on the PATH of login shells only.
    program = shutil.which("axcl-smi") or "/usr/bin/axcl/axcl-smi"
    try:
        return subprocess.run([program], capture_output=True, errors="replace", timeout=_SMI_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def gather(is_card: bool) -> Event:
    facts: Event = {"python": platform.python_version(), "pid": os.getpid(), "meminfo": _text("/proc/meminfo")}
    if is_card:
        return facts | {"smi": _smi()}
    return facts | {name: _text(os.path.join(PROC, name)) for name in ("chip_type", "version", "mem_cmm_info")}
