"""Diagnosing a mixture of experts. No other tool says why a checkpoint does not fit, so there is no peer."""

import json

import workbench as wb
from benchmarks.harness import Case, command
from workbench.convert.alignment import align


def cases(inputs):
    path = inputs.many()
    store = wb.open(path)
    shapes = dict(store.table["shape"])
    other = {f"net.{name}".replace(".mlp.", ".moe."): shape for name, shape in shapes.items()}
    listed = inputs.made("diagnose-shapes.json", lambda target: target.write_text(json.dumps(other)))
    diagnosis = wb.diagnose(store, other)
    assert len(diagnosis.causes) == 2

    def explore():
        explorer = diagnosis.explore()
        explorer.table.picked = 0
        explorer.close()

    yield Case("diagnose: all fits", lambda: wb.diagnose(path, shapes).table, limit_ms=3000)
    yield Case("diagnose: two renamings", lambda: wb.diagnose(path, other).table, limit_ms=10_000)
    yield Case("diagnose: repair", diagnosis.repair, limit_ms=10_000)
    yield Case("diagnose: open a cause in the widget", explore)
    yield Case("diagnose: command line", lambda: command("diagnose", path, listed), own_process=True)
    yield Case("align: equal names", lambda: align(store.checkpoint, store.checkpoint).listing, limit_ms=20)
