"""Tracing and porting on a real GPU, against the same models on the CPU."""

import copy
import subprocess
import sys

import pytest

import workbench as wb
from tests import needs

torch = needs.package("torch")

from torch import nn  # noqa: E402

from tests.builders.implementations import trained  # noqa: E402
from tests.tracing.models import FAULTS, Fused, LeNet, Split, Wired, noise, token_ids  # noqa: E402
from tests.tracing.test_port import PAIRS, logits  # noqa: E402

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def seeded():
    needs.cuda()
    torch.manual_seed(0)


@pytest.fixture(params=["highest", "high"])
def matmul_precision(request):
    """`high` lets products use TF32, as cuDNN's layers do by default."""
    torch.set_float32_matmul_precision(request.param)
    yield request.param
    torch.set_float32_matmul_precision("highest")


def on_gpu(model):
    return copy.deepcopy(model).cuda()


def test_a_trace_holds_what_hooks_see():
    model, images, seen = LeNet().cuda(), noise(2, 1, 28, 28).cuda(), {}
    flow = wb.trace(model, images)
    for name in ("conv1", "pool2", "fc"):
        getattr(model, name).register_forward_hook(lambda _, x, y, name=name: seen.update({name: y.detach().cpu()}))
    model(images)
    assert all(torch.equal(flow[name].to_torch(), values) for name, values in seen.items())


LAYERS = {
    "linear": (lambda: nn.Linear(256, 256), (64, 256)),
    "convolution": (lambda: nn.Conv2d(64, 64, 3), (8, 64, 32, 32)),
    "transposed convolution": (lambda: nn.ConvTranspose2d(64, 64, 3), (8, 64, 32, 32)),
    "lstm": (lambda: nn.LSTM(256, 256, 2), (16, 32, 256)),
    "gru": (lambda: nn.GRU(256, 256), (16, 32, 256)),
    "rnn": (lambda: nn.RNN(256, 256), (16, 32, 256)),
    "encoder": (lambda: nn.TransformerEncoderLayer(256, 4, batch_first=True), (8, 32, 256)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_gpus_rounding_is_no_fault(name, matmul_precision):
    build, shape = LAYERS[name]
    model, x = nn.Sequential(build()).eval(), noise(*shape)
    assert wb.diff(wb.trace(model, x), wb.trace(on_gpu(model), x.cuda())).same


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_where_it_is_on_the_cpu(fault):
    fused = Fused()
    split = Split(fused)
    split.blocks[2].plant(fault)
    baseline, ids = wb.trace(fused, token_ids()), token_ids()
    expected = wb.diff(baseline, wb.trace(split, ids)).first_bad
    with torch.device("cuda"):  # for the mask that it makes
        assert wb.diff(baseline, wb.trace(on_gpu(split), ids.cuda())).first_bad == expected is not None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_no_fault(dtype):
    model, ids = Fused().cuda(), token_ids().cuda()
    with torch.autocast("cuda", dtype):
        narrow = wb.trace(model, ids)
    assert wb.diff(wb.trace(model, ids), narrow).same


def test_gradients_are_torchs_and_the_model_is_left_as_found():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).cuda()
    x, before, random_state = noise(16, 8).cuda(), copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
    flow = wb.trace(model, x, backward=True)
    assert torch.equal(torch.cuda.get_rng_state(), random_state) and model[0].weight.grad is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model(x).sum().backward()
    torch.testing.assert_close(flow["0.weight.grad"].to_torch(), model[0].weight.grad.cpu())


def test_the_first_nan_is_found():
    model = Fused().cuda()
    model.h[2].fc.weight.data[0, 0] = torch.nan
    assert wb.trace(model, token_ids().cuda(), values=False).first_nan == "h.2.fc"


@pytest.mark.parametrize("model, x", [(nn.Linear(4, 2), (3, 4)), (nn.Conv2d(1, 2, 3), (1, 1, 8, 8))], ids=str)
def test_an_input_left_on_the_cpu_is_explained(model, x):
    with pytest.warns(wb.WorkbenchWarning, match="a tensor on cpu from the input and a tensor on cuda:0"):
        wb.trace(nn.Sequential(on_gpu(model)), noise(*x))


def test_an_id_past_the_table_leaves_the_gpu_usable():
    code = """
import torch, workbench as wb
model = torch.nn.Sequential(torch.nn.Embedding(10, 2)).cuda()
print(wb.trace(model, torch.tensor([3, 12]).cuda()).failed_at, model[0].weight.cpu().shape[0])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "0 10\n" and "was asked for row 12" in done.stderr, done.stderr[-600:]


@pytest.mark.parametrize("name", PAIRS)
def test_a_port_loads_and_agrees(name, matmul_precision):
    source, target, make_input = PAIRS[name]()
    source, x = trained(source), make_input()
    gpu_source, gpu_target = on_gpu(source), on_gpu(target)
    with torch.autocast("cuda"):
        ported = wb.port(gpu_source, gpu_target, x.cuda())
    assert ported.ok, ported.reason
    assert torch.get_float32_matmul_precision() == matmul_precision and torch.backends.cudnn.allow_tf32
    target.load_state_dict(ported.store.to_torch())
    torch.testing.assert_close(logits(target, x), logits(source, x), rtol=1e-4, atol=1e-4)


def test_a_port_of_recurrent_layers():
    source = Wired(lambda m, x: m.a(x)[0], a=nn.LSTM(16, 32, 2)).cuda()
    target = Wired(lambda m, x: m.b(x)[0], b=nn.LSTM(16, 32, 2)).cuda()
    x, before = noise(5, 3, 16).cuda(), copy.deepcopy(target.state_dict())
    ported = wb.port(source, target, x)
    assert ported.ok, ported.reason
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)
    target.load_state_dict(ported.store.to_torch())
    torch.testing.assert_close(target(x), source(x))
