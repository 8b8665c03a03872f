"""Opening Keras's and TensorFlow's files. Whole processes are timed, since importing them is most of their cost.

WORKBENCH_TENSORFLOW names a Python that has tensorflow, keras and ai-edge-litert, which the project's own lacks.
"""

import subprocess

from benchmarks.harness import CannotRun, Case, peer_path, python
from benchmarks.targets import faster, within

WRITE_CHECKPOINT = """
import tensorflow as tf
variables = [tf.Variable(tf.random.normal((256, 256))) for _ in range({count})]
tf.train.Checkpoint(weights=variables).write({path!r})
"""
READ_CHECKPOINT = """
import tensorflow as tf
reader = tf.train.load_checkpoint({path!r})
arrays = [reader.get_tensor(key) for key in reader.get_variable_to_shape_map() if key.startswith("weights")]
"""
MODEL = """
import keras, pathlib, tensorflow as tf
layers = [keras.layers.Dense({width}, use_bias=False) for _ in range({count})]
model = keras.Sequential([keras.Input(({width},)), *layers])
"""
WRITE_KERAS = MODEL + "model.save({path!r})"
READ_KERAS = "import keras; arrays = keras.models.load_model({path!r}).get_weights()"
WRITE_TFLITE = MODEL + "pathlib.Path({path!r}).write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())"
READ_TFLITE = """
interpreter = Interpreter({path!r})
arrays = [interpreter.get_tensor(t["index"]) for t in interpreter.get_tensor_details() if min(t["shape"]) > 1]
"""
OURS = "import workbench as wb; arrays = wb.open({path!r}).to_numpy().values()"
ANSWER = "\nprint(sorted((array.size, float(array.flat[-1])) for array in arrays))"


def _run(code):
    peer = peer_path("WORKBENCH_TENSORFLOW", "a Python that has TensorFlow")
    return subprocess.check_output([peer, "-I", "-c", code], text=True, stderr=subprocess.DEVNULL)


def _require(module):
    if _run(f"import importlib.util; print(importlib.util.find_spec({module!r}))").strip() == "None":
        raise CannotRun(f"the Python in WORKBENCH_TENSORFLOW has no {module}")


def _made(inputs, name, code, count, width=512):
    _require("tensorflow")
    sizes = {"count": inputs.scaled(count), "width": width}
    return str(inputs.made(name, lambda path: _run(code.format(path=str(path), **sizes))))


def _same(ours, theirs):
    assert ours == theirs


def _case(job, path, peer_code, peer_name, size="100 MB", target=None):
    return Case(
        f"{job} of {size}, whole process",
        ours=lambda: python(OURS.format(path=path) + ANSWER),
        peer=lambda: _run(peer_code.format(path=path) + ANSWER),
        peer_name=peer_name,
        agree=_same,
        targets=[target or faster(2)],
    )


def time_checkpoint(inputs):
    prefix = _made(inputs, "tensorflow-checkpoint", WRITE_CHECKPOINT, 400)
    return _case("Open, read and verify a TensorFlow checkpoint", prefix, READ_CHECKPOINT, "tf.train.load_checkpoint")


def time_keras(inputs):
    path = _made(inputs, "dense.keras", WRITE_KERAS, 100)
    return _case("Open, read and verify a .keras model", path, READ_KERAS, "keras.models.load_model")


def time_tflite(inputs):
    path = _made(inputs, "dense.tflite", WRITE_TFLITE, 100)
    code = "import tensorflow as tf; Interpreter = tf.lite.Interpreter" + READ_TFLITE
    return _case("Open and read a TFLite model", path, code, "tf.lite.Interpreter")


def _against_litert(path, size):
    """Starting Python and NumPy is half of this peer's time on a small file, so the target is the half second."""
    code = "from ai_edge_litert.interpreter import Interpreter" + READ_TFLITE
    return _case("Open and read a TFLite model", path, code, "ai-edge-litert's Interpreter", size, within(500))


def time_litert(inputs):
    _require("ai_edge_litert")
    return _against_litert(_made(inputs, "dense.tflite", WRITE_TFLITE, 100), "100 MB")


def time_litert_large(inputs):
    _require("ai_edge_litert")
    return _against_litert(_made(inputs, "wide.tflite", WRITE_TFLITE, 60, width=2048), "1 GB")
