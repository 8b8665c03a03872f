"""How time grows with the input, how much of it Python takes, and what a cluster costs."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import workbench as wb
from benchmarks.harness import Case, Verdict
from benchmarks.inputs import TOKEN_TABLE, Inputs, random_values
from benchmarks.targets import at_most_times
from workbench.core.arrays import zeros
from workbench.core.dtypes import UINT8
from workbench.core.scan import Job, scan


def growth_case(inputs, title, make_file, job):
    large, small = make_file(inputs), make_file(Inputs(inputs.root, inputs.scale / 10))
    return Case(
        title,
        ours=lambda: job(wb.open(large)),
        peer=lambda: job(wb.open(small)),
        peer_name="ourselves on a tenth",
        targets=[at_most_times(12)],
    )


def time_tensors(inputs):
    title = "Ten times the tensors: statistics of 90,000"
    return growth_case(inputs, title, Inputs.experts, lambda store: store.stats())


def time_bytes(inputs):
    title = "Ten times the bytes: statistics of 1 GB"
    return growth_case(inputs, title, lambda sized: sized.gigabyte("bfloat16"), lambda store: store.stats())


def time_rows(inputs):
    title = "Ten times the rows: norms and flags of 262,144 tokens"
    return growth_case(inputs, title, Inputs.token_table, lambda store: store.embeddings().table)


def time_name_length(inputs):
    def long_names(sized):
        path_in_block = "branch." * sized.scaled(140)
        arrays = {f"layers.{layer}.{path_in_block}weight": np.ones(1, np.float32) for layer in range(10_000)}
        return sized.made("long-names.safetensors", lambda path: save_file(arrays, path))

    title = "Ten times the name length: display 10,000 names of 1,000 characters"
    return growth_case(inputs, title, long_names, lambda store: store._repr_html_())


def little_time_under_the_gil(case, times):
    """py-spy samples this process while the job is repeated, and keeps the samples in which a thread has the GIL."""
    rate, seconds = 500, 30
    with tempfile.TemporaryDirectory() as folder:
        samples = Path(folder) / "samples"
        options = ["--gil", "--idle", "--nonblocking", "--format=raw", f"--rate={rate}", f"--duration={seconds}"]
        command = [Path(sys.executable).with_name("py-spy"), "record", *options, "-o", samples, f"--pid={os.getpid()}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
            cpu, wall = time.process_time(), time.perf_counter()
            while spy.poll() is None:
                case.ours()
            busy_cores = (time.process_time() - cpu) / (time.perf_counter() - wall)
        with_gil = sum(int(line.rpartition(" ")[2]) for line in samples.read_text().splitlines())
    share = with_gil / (rate * seconds) / busy_cores
    return Verdict(f"GIL held for {share:.1%} of CPU time, of 3%", share < 0.03)


def large_model(inputs, seed):
    """4.1 GB of bfloat16, in as many tensors as a language model of that size has."""

    def write(path):
        width, inner = inputs.scaled(2048), 8192
        shapes = {f"self_attn.{letter}_proj": (2048, width) for letter in "qkvo"}
        shapes |= {f"mlp.{part}_proj": (inner, width) for part in ("gate", "up", "down")}
        shapes |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        block = {name: random_values(shape, "bfloat16", seed) for name, shape in shapes.items()}
        arrays = {f"model.layers.{n}.{name}.weight": values for n in range(28) for name, values in block.items()}
        save_file(arrays | {TOKEN_TABLE: random_values((83_000, width), "bfloat16", seed)}, path)

    return inputs.made(f"large-model-{seed}.safetensors", write)


def time_gil_stats(inputs):
    path = large_model(inputs, 0)
    targets = [little_time_under_the_gil]
    return Case("Statistics, 4.1 GB in 253 tensors", lambda: wb.open(path).stats(), targets=targets, reads=[path])


def time_gil_diff(inputs):
    paths = large_model(inputs, 0), large_model(inputs, 1)
    targets = [little_time_under_the_gil]
    return Case("Diff of two such models", lambda: wb.diff(*paths).table, targets=targets, reads=paths)


def do_nothing(job, box):
    return True


def time_dask_tasks(inputs):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    cluster = inputs.cleanup.enter_context(LocalCluster(n_workers=2, threads_per_worker=1, **options))
    client = inputs.cleanup.enter_context(cluster.get_client())
    # A block of the usual task's size makes one task, and zeros are never read.
    task_bytes = 64 << 20
    jobs = [Job((zeros((inputs.scaled(500), task_bytes), UINT8),), tile=(1, task_bytes))]
    return Case("500 empty tasks on two Dask workers", lambda: scan(jobs, do_nothing, executor=client))
