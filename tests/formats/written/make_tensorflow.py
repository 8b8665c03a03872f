"""Write `tensorflow.zip`: small files, and the values that Keras, TensorFlow and its TFLite interpreter read from them.

Run it in an environment of its own, with `pip install tensorflow-cpu tf_keras`:

    python make_tensorflow.py
"""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

TARGET = Path(__file__).resolve().parent / "tensorflow.zip"
rng = np.random.default_rng(0)
expected = {}


def expect(file, name, value):
    value = np.asarray(value)
    expected[f"{file}|{name}"] = value.astype(np.float32) if value.dtype.name == "bfloat16" else value


def trained(library):
    layers = library.layers
    tokens = library.Input((4,), dtype="int32")
    x = layers.Embedding(7, 3, name="tokens")(tokens)
    x = layers.BatchNormalization(name="norm")(layers.Conv1D(2, 2, name="conv")(x))
    model = library.Model(tokens, layers.Dense(2, name="head")(layers.LSTM(2, name="memory")(x)), name="tagger")
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(rng.integers(0, 7, (4, 4)), rng.normal(size=(4, 2)))
    return model


def expect_model(file, model):
    for layer in model.layers:
        for weight in layer.weights:
            expect(file, f"{layer.name}/{weight.name.rpartition('/')[2].removesuffix(':0')}", weight.numpy())


def expect_checkpoint(prefix):
    reader = tf.train.load_checkpoint(prefix)
    for key, dtype in reader.get_variable_to_dtype_map().items():
        if dtype != tf.string:
            expect(prefix, key, reader.get_tensor(key))


def write_keras():
    for library, files in ((tf_keras, ("keras2.h5", "keras2.keras")), (keras, ("keras3.h5", "keras3.keras"))):
        model = trained(library)
        for file in files:
            model.save(file)
            expect_model(file, library.models.load_model(file, compile=False))
        file = files[0].replace(".h5", ".weights.h5" if library is keras else "_weights.h5")
        model.save_weights(file)
        expect_model(file, model)
    half = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head", dtype="bfloat16")])
    half.save_weights("bfloat16.weights.h5")
    expect_model("bfloat16.weights.h5", half)


def write_sharded():
    """Shards of 100 bytes, so that layers lie across two."""
    layers = keras.layers
    stack = [
        layers.Embedding(7, 3, name="tokens"),
        layers.BatchNormalization(name="norm"),
        layers.Dense(5, name="head"),
    ]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *stack])
    model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    os.mkdir("sharded")
    model.save_weights("sharded/model.weights.json", max_shard_size=100 / 2**30)
    expect_model("sharded", model)


def write_frozen_and_sparse():
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder("float32", (1, 2), name="input") @ tf.constant([[1.0], [2.0]], name="kernel")
    Path("frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = tf_keras.Sequential([tf_keras.layers.Dense(16, input_shape=(16,), use_bias=False)])
    model.set_weights([np.eye(16)])
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    Path("sparse.tflite").write_bytes(converter.convert())


def write_checkpoints():
    old = tf_keras.Sequential([tf_keras.layers.Dense(2, name="head", input_shape=(3,))], name="small")
    for optimizer, folder in ((tf_keras.optimizers.legacy.Adam(), "slots"), (tf_keras.optimizers.Adam(), "run")):
        old.compile(optimizer, "mse", run_eagerly=True)
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=old, optimizer=optimizer), folder, 2)
        for _ in range(2):
            old.train_on_batch(rng.normal(size=(4, 3)), rng.normal(size=(4, 2)))
            expect_checkpoint(manager.save())
    old.save("saved2")
    expect_checkpoint("saved2/variables/variables")
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head")], name="small").export("saved3")
    expect_checkpoint("saved3/variables/variables")
    for folder in ("saved2", "saved3"):
        Path(folder, "saved_model.pb").write_bytes(b"")  # the graph is large, and is not read

    v1 = tf.compat.v1
    os.mkdir("graph")
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        kernel = v1.get_variable("dense/kernel", (3, 2))
        v1.get_variable("rows", (200, 2), partitioner=v1.fixed_size_partitioner(3))
        v1.get_variable("columns", (2, 5), partitioner=v1.fixed_size_partitioner(2, axis=1))
        with tf.device("/cpu:1"):  # a second shard
            for dtype in ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float16",
                          "bfloat16", "float64", "complex64", "complex128"):  # fmt: skip
                v1.Variable(rng.uniform(0, 9, 3).astype(tf.as_dtype(dtype).as_numpy_dtype), name=dtype, trainable=False)
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(kernel), var_list=[kernel])
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(sharded=True)
        saver.save(session, "graph/model.ckpt", write_meta_graph=False, write_state=False)
        v1.train.Saver([kernel], write_version=1).save(session, "./v1.ckpt", write_meta_graph=False, write_state=False)
    expect_checkpoint("graph/model.ckpt")


def write_tflite():
    layers = tf_keras.layers
    stack = [layers.Conv2D(4, 2, input_shape=(4, 4, 2), bias_initializer="random_normal")]
    model = tf_keras.Sequential([*stack, layers.DepthwiseConv2D(2), layers.Flatten(), layers.Dense(64)])
    for kind in ("float32", "float16", "dynamic", "int8"):
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        if kind != "float32":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if kind == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if kind == "int8":
            converter.representative_dataset = lambda: [[rng.normal(size=(1, 4, 4, 2)).astype(np.float32)]]
        file = f"{kind}.tflite"
        Path(file).write_bytes(converter.convert())
        interpreter = tf.lite.Interpreter(file)
        for tensor in interpreter.get_tensor_details():
            try:
                values = interpreter.get_tensor(tensor["index"])
            except ValueError:  # before tensors are allocated, only the constants have values
                continue
            expect(file, tensor["name"], values)
            parameters = tensor["quantization_parameters"]
            if parameters["scales"].size:
                shape = [-1 if axis == parameters["quantized_dimension"] else 1 for axis in range(values.ndim)]
                codes = (values - parameters["zero_points"].reshape(shape)).astype(np.float32)
                expect(f"{file} dequantised", tensor["name"], codes * parameters["scales"].reshape(shape))


if __name__ == "__main__":
    os.chdir(work := tempfile.mkdtemp())
    keras.utils.set_random_seed(0)
    for write in (write_keras, write_checkpoints, write_tflite, write_sharded, write_frozen_and_sparse):
        write()
    np.savez("expected.npz", **expected)
    Path("versions.txt").write_text("".join(f"{m.__name__} {m.__version__}\n" for m in (tf, keras, tf_keras)))
    with zipfile.ZipFile(TARGET, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            archive.write(path)
    shutil.rmtree(work)
