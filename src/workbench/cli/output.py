"""What the subcommands share: `--json`, and printing."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pandas as pd


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _plain(value: object) -> Any:
    if isinstance(value, pd.DataFrame):
        table = value.reset_index() if any(value.index.names) else value
        rows = zip(*(table[column].tolist() for column in table.columns), strict=True)
        return [dict(zip(table.columns, row, strict=True)) for row in rows]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return None if value is pd.NA else str(value)


def print_json(value: object) -> None:
    """Print as strict JSON. A DataFrame becomes a list of rows; NaN and Inf become null."""
    sys.stdout.write(msgspec.json.encode(value, enc_hook=_plain).decode() + "\n")
