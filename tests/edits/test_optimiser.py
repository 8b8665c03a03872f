import copy
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests import needs
from workbench.edits.optimiser.pairing import Parameter, pair
from workbench.models.optimiser import Entry


def assert_names_are_right(state, optimiser, model):
    """The live optimiser knows its parameters by identity."""
    expected = {
        f"{name}.{slot}": value
        for name, parameter in model.named_parameters()
        for slot, value in optimiser.state.get(parameter, {}).items()
        if hasattr(value, "shape")
    }
    assert expected and set(state) == set(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(state[name].numpy(), value.numpy(), err_msg=name)


def train(folder, frozen):
    torch, transformers = needs.package("torch"), needs.package("transformers")
    needs.package("accelerate")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=16, num_hidden_layers=3, tie_word_embeddings=True, **sizes)
    model = transformers.Qwen2ForCausalLM(config)
    for layer in frozen:
        model.model.layers[layer].requires_grad_(False)
    schedule = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "weight_decay": 0.1}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **schedule)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (8, 5))]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return trainer


def test_a_trainer_run_with_a_frozen_layer(tmp_path):
    trainer = train(tmp_path, frozen=[1])
    model, store = trainer.model, wb.open(tmp_path / "checkpoint-4")
    assert_names_are_right(state := store.optimizer(model), trainer.optimizer, model)
    assert [state.metadata[f"param_groups.{group}.weight_decay"] for group in (0, 1)] == [0.1, 0]
    assert "model.norm.weight" in state.metadata["param_groups.1.params"]

    for unfrozen in (None, copy.deepcopy(model).requires_grad_(True), copy.deepcopy(model).requires_grad_(False)):
        with pytest.raises(wb.WorkbenchError, match=r"may be model.layers.0.* or model.layers.1.*frozen="):
            store.optimizer(unfrozen)
    run = wb.history(tmp_path)
    assert set(run.frozen) == {name for name, value in model.named_parameters() if not value.requires_grad}
    for frozen in ("layers.1", run.frozen):
        assert_names_are_right(store.optimizer(frozen=frozen), trainer.optimizer, model)
    with pytest.raises(wb.WorkbenchError, match="No tensor is called"):
        store.optimizer(frozen="layers.7")

    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert run.log["loss"].to_dict() == {entry["step"]: entry["loss"] for entry in logged}
    assert run.plot().axes[1].lines[0].get_ydata().tolist() == [entry["grad_norm"] for entry in logged]


def test_a_trainer_run_needs_no_model(tmp_path):
    trainer = train(tmp_path, frozen=[])
    for source in ("checkpoint-4", "checkpoint-4/optimizer.pt"):
        state = wb.open(tmp_path / source).optimizer()
        assert_names_are_right(state, trainer.optimizer, trainer.model)
    assert not state.summary()["params"].any()
    with pytest.raises(wb.WorkbenchError, match="reads|source"):
        state.save(tmp_path / source, overwrite=True)


def stepped(make_optimiser, freeze=(), affine=True):
    torch = needs.package("torch")
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(3, 4), nn.BatchNorm1d(4, affine=affine), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
    )
    for layer in freeze:
        model[layer].requires_grad_(False)
    optimiser = make_optimiser(torch.optim, model)
    model(torch.randn(5, 3)).square().sum().backward()
    optimiser.step()
    return model, optimiser


def by_decay(model):
    return [{"params": [p for p in model.parameters() if p.ndim == axes]} for axes in (2, 1)]


OPTIMISERS = {
    "adam": lambda optim, model: optim.Adam(model.parameters(), amsgrad=True),
    "sgd": lambda optim, model: optim.SGD(by_decay(model), momentum=0.9),
    "adafactor": lambda optim, model: optim.Adafactor(by_decay(model)),
    "factored": lambda _, model: needs.package("transformers").Adafactor(model.parameters()),
    "rmsprop": lambda optim, model: optim.RMSprop([{"params": [p]} for p in model.parameters()]),
    "named": lambda optim, model: optim.AdamW(list(model.named_parameters())[::-1]),
}


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_state_under_any_key_in_a_file_or_in_memory(tmp_path, kind):
    # In decay groups, a norm's weight and bias would fit in sorted order too, and be asked about.
    has_decay_groups = kind in ("sgd", "adafactor")
    model, optimiser = stepped(OPTIMISERS[kind], [2] if kind in ("adam", "named") else [], affine=not has_decay_groups)
    saved = {"net": model.state_dict(), "whatever": [optimiser.state_dict()], "epoch": 3}
    needs.package("torch").save(saved, tmp_path / "last.pt")
    for source, given_model in itertools.product([saved, tmp_path / "last.pt"], [None, model]):
        assert_names_are_right(wb.open(source).optimizer(given_model), optimiser, model)


def test_groups_of_the_same_shapes_are_asked_for():
    model, optimiser = stepped(lambda optim, model: optim.Adam([{"params": model[n].parameters()} for n in (3, 2)]))
    store = wb.open(optimiser.state_dict())
    with pytest.raises(wb.WorkbenchError, match="may be 2.weight or 3.weight.*names="):
        store.optimizer(model)
    assert_names_are_right(store.optimizer(names=["3.weight", "3.bias", "2.weight", "2.bias"]), optimiser, model)
    with pytest.raises(wb.WorkbenchError, match="needs 4 different names"):
        store.optimizer(names=["3.weight"])
    with pytest.raises(wb.WorkbenchError, match="no weights to name them by"):
        store.optimizer()
    with pytest.raises(wb.WorkbenchError, match=r"does not fit.*\(4, 4\)"):
        store.optimizer({"w": np.ones(3)})
    with pytest.raises(wb.WorkbenchError, match="no optimiser state"):
        wb.open(model).optimizer()


def test_a_file_that_sorts_its_names_gives_no_order(tmp_path):
    model, optimiser = stepped(OPTIMISERS["adam"])
    weights = wb.open(model).save(tmp_path / "weights.safetensors")
    with pytest.raises(wb.WorkbenchError, match="order of the parameters is not kept"):
        wb.open(optimiser.state_dict()).optimizer(weights)


def test_state_that_is_keyed_by_name():
    fsdp = {"state": {"a.0.w": {"exp_avg": np.ones(2), "step": 7}}, "param_groups": [{"params": ["a.0.w"]}]}
    state = wb.open({"optim": fsdp}).optimizer()
    assert list(state) == ["a.0.w.exp_avg"] and state.metadata["a.0.w.step"] == 7
    tree = {"Dense_0": {"kernel": np.ones((2, 2))}}
    optax = wb.open({"params": tree, "opt_state": [{"mu": tree, "nu": tree}]}).optimizer()
    assert list(optax) == ["Dense_0/kernel/mu", "Dense_0/kernel/nu"]


@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, None])), min_size=2, max_size=9), st.booleans())
def test_a_name_that_is_given_is_never_wrong(layout, knows_frozen):
    """Each parameter has a size and a group, or None if it is frozen."""
    parameters = [
        Parameter(str(place), (size,), group is not None or not knows_frozen)
        for place, (size, group) in enumerate(layout)
    ]
    groups = [
        [
            Entry("", str(place), None, {"m": 0}, (size,))
            for place, (size, group) in enumerate(layout)
            if group == number
        ]
        for number in (0, 1)
    ]
    found = pair(groups, parameters)
    assert found.fits and all(path == f"state.{name}" for path, name in found.names.items())
    assert len(found.names) + len(found.doubts) == sum(map(len, groups))


def attention_state():
    weights = {f"{name}_proj.weight": np.ones((2, 2)) for name in "qkvo"}
    state = {number: {"exp_avg": np.full((2, 2), number)} for number in range(4)}
    return weights, {"state": state, "param_groups": [{"params": list(state)}]}


def test_weights_that_were_sorted_on_their_way_to_a_torch_file_give_no_order(tmp_path):
    weights, state = attention_state()
    assert wb.open(state).optimizer(weights, names=list(weights))["q_proj.weight.exp_avg"].numpy().max() == 0
    wb.open(dict(sorted(weights.items()))).save(tmp_path / "sorted.pt")
    with pytest.raises(wb.WorkbenchError, match="order of the parameters is not kept"):
        wb.open(state).optimizer(tmp_path / "sorted.pt")
    numbered = {f"fc{number}.weight": np.ones((2, 2)) for number in range(4)}
    assert wb.open(state).optimizer(numbered)["fc2.weight.exp_avg"].numpy().max() == 2


def test_given_names_are_checked_against_shapes():
    model, optimiser = stepped(OPTIMISERS["sgd"])
    in_model_order = [name for name, _ in model.named_parameters()]
    state = optimiser.state_dict()
    for saved, given_model in [({"net": model.state_dict(), "opt": state}, None), (state, model)]:
        with pytest.raises(wb.WorkbenchError, match=r"0.bias, of shape \(4,\), .*state.1, of shape \(4, 4\)"):
            wb.open(saved).optimizer(given_model, names=in_model_order)
        by_group = sorted(in_model_order, key=lambda name: -model.get_parameter(name).ndim)
        assert_names_are_right(wb.open(saved).optimizer(given_model, names=by_group), optimiser, model)


def test_a_misfit_gets_advice_that_can_help():
    model, optimiser = stepped(lambda optim, model: optim.Adam(list(model.parameters())[::-1]))
    with pytest.raises(wb.WorkbenchError, match="reordered.*names="):
        wb.open(optimiser.state_dict()).optimizer(model)
    with pytest.raises(wb.WorkbenchError, match="without its param_groups"):
        wb.open({"state": optimiser.state_dict()["state"]}).optimizer(model)


@pytest.mark.parametrize("groups", [[[0, 1, 2, 3]], [[0], [1], [2], [3]]], ids=["one group", "a group each"])
def test_any_grouping_may_have_been_sorted(groups):
    weights, state = attention_state()
    weights["z.weight"], state["state"][4] = np.ones(3), {"exp_avg": np.ones(3)}
    groups = [[*groups[0], 4]] if len(groups) == 1 else [*groups, [4]]
    store = wb.open(state | {"param_groups": [{"params": group} for group in groups]})
    with pytest.raises(wb.WorkbenchError, match="q_proj.weight if each group.*k_proj.weight if the trainer sorted"):
        store.optimizer(weights)
    # Sorted, this last tensor would come first, so only the model's order fits.
    weights["a.weight"] = weights.pop("z.weight")
    assert store.optimizer(weights)["q_proj.weight.exp_avg"].numpy().max() == 0


def test_groups_that_may_have_been_sorted_are_asked_about():
    torch = needs.package("torch")
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("query", "key", "value")})
    parameters = dict(model.named_parameters())
    groups = [sorted(name for name in parameters if name.endswith(leaf)) for leaf in ("weight", "bias")]
    optimiser = torch.optim.AdamW([{"params": [parameters[name] for name in group]} for group in groups])
    sum(scale * value.sum() for scale, value in enumerate(parameters.values(), 1)).backward()
    optimiser.step()
    store = wb.open({"optimizer": optimiser.state_dict()})
    with pytest.raises(wb.WorkbenchError, match="query.weight if each group.*key.weight if the trainer sorted"):
        store.optimizer(model)
    named = store.optimizer(model, names=groups[0] + groups[1])
    for name, value in parameters.items():
        assert torch.equal(named.to_torch()[f"{name}.exp_avg"], optimiser.state[value]["exp_avg"])
