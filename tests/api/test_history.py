import numpy as np
import pytest
from safetensors.numpy import save_file

import workbench as wb
from workbench.formats.steps import step_numbers

STEPS = [50, 100, 900, 1000]


def weights(step):
    arrays = {f"layers.{n}.{leaf}": np.full((2, 2), 1 + n * step / 1000) for n in (2, 10) for leaf in ("_up", "$down$")}
    if step >= 900:
        arrays["layers.10._up"][0, 1] = np.nan
    if step >= 1000:
        arrays["layers.2._up"][0, 0] = np.nan
    return arrays


@pytest.fixture
def run(tmp_path):
    for step in STEPS:
        (tmp_path / f"checkpoint-{step}").mkdir()
        save_file(weights(step), tmp_path / f"checkpoint-{step}" / "model.safetensors")
    return tmp_path


def test_a_run_in_step_order_however_it_is_named(run):
    shuffled = sorted(run.iterdir())
    for sources in (
        run,
        f"{run}/checkpoint-*",
        f"{run}/*/model.safetensors",
        shuffled,
        {s: weights(s) for s in STEPS[::-1]},
    ):
        history = wb.history(sources)
        assert history.steps == STEPS and history.first_nan == (900, "layers.10._up")
        course = history.table.loc["layers.2.$down$"]
        assert course["norm"].tolist() == pytest.approx([2.2, 2.4, 5.6, 6])
        assert course["rel_l2"].tolist() == pytest.approx([np.nan, 0.1 / 1.1, 1.6 / 1.2, 0.2 / 2.8], nan_ok=True)


def test_displays_and_plots(run):
    history = wb.history(run)
    assert "NaN first appears at step 900, in 1 tensor: layers.10._up" in history._repr_html_()
    assert "4 checkpoints of 4 tensors" in repr(history)
    figure = history.plot()
    assert figure._repr_png_()[0].startswith(b"\x89PNG")
    assert figure.axes[0].lines[0].get_ydata()[:2].tolist() == pytest.approx([2.2, 2.4])
    assert len(figure.legends[0].texts) == 3
    assert wb.history([{"w": np.ones(1)}]).plot("max").axes[1].lines[0].get_ydata().tolist() == [1]


def test_select_and_a_wrapper_added_in_mid_run():
    wrapped = {f"module.{name}": values for name, values in weights(100).items()}
    history = wb.history([weights(50), wrapped], select="layers.2.*")
    assert history.steps == [0, 1] and history.first_nan is None
    assert history.table["rel_l2"].tolist() == pytest.approx([np.nan] * 2 + [0.1 / 1.1] * 2, nan_ok=True)
    with pytest.raises(wb.WorkbenchError, match="no tensor that matches"):
        wb.history([wrapped], select="nothing")


def test_a_checkpoint_with_no_step_is_left_out_aloud(run):
    (run / "checkpoint-best").mkdir()
    with pytest.warns(wb.WorkbenchWarning, match="checkpoint-best"):
        assert wb.history(f"{run}/checkpoint-*").steps == STEPS
    with pytest.raises(FileNotFoundError, match="No checkpoint with a step"):
        wb.history(run / "checkpoint-best")


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["run7/gpt2_0000100.pt", "run7/gpt2_0000200.pt"], [100, 200]),
        (["0000100_adapters.safetensors", "0000200_adapters.safetensors"], [100, 200]),
        (["model-10-loss2.31.pt", "model-20-loss1.9.pt"], [10, 20]),
        (["global_step5", "global_step15"], [5, 15]),
        (["lr3-steps100/ckpt-5", "lr3-steps100/ckpt-7"], [5, 7]),
        (["runs/v2/checkpoint-500"], [500]),
    ],
)
def test_steps_are_read_from_names(names, steps):
    assert step_numbers(names) == steps


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["model_500.pt", "model_1k.pt", "model_1.5k.pt"], [500, 1000, 1500]),
        (["val_loss=0.52-epoch=1.ckpt", "val_loss=0.31-epoch=2.ckpt"], [1, 2]),
        (["loss0.52_100.pt", "loss0.31_200.pt"], [100, 200]),
        (["seed3_500_steps.pt", "seed2_900_steps.pt"], [500, 900]),
    ],
)
def test_other_numbers_are_not_taken_for_steps(names, steps):
    assert step_numbers(names) == steps


def test_a_numbered_folder_beside_the_checkpoints(tmp_path):
    for step in 50, 100:
        wb.open(weights(step)).save(tmp_path / f"checkpoint-{step}")
    (tmp_path / "eval_2024").mkdir()
    assert wb.history(tmp_path).steps == [50, 100]


def test_steps_that_are_one_live_view_are_warned_of():
    weights, steps = np.ones(4, np.float32), {}
    for step in (0, 1):
        weights += 1
        steps[step] = {"w": weights}
    with pytest.warns(UserWarning, match=r"Two steps share memory for 1 tensor \(w\)"):
        wb.history(steps)
