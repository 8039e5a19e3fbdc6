import copy
import io
import math
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpt1
from gpt1.training.presets import PRESETS
from gpt1.training.recipe import Recipe


def small(device):
    return nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.Linear(9, 3)).to(device)


def update(optimizer, model, x, factor=1.0):
    optimizer.zero_grad()
    optimizer.backward(model(x).square().mean() * factor)
    return optimizer.step().tolist()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize("clip", [0, 0.05, 100])
def test_equals_clipping_then_pytorchs_adamw(device, clip, scale_loss):
    model, rates = small(device), [0.01, 0.03, 0.02, 0.02]
    twin = copy.deepcopy(model)
    # A large epsilon, or Adam would hide the size of the gradient, and so a wrong clip or scale.
    ours = gpt1.AdamW(model, torch.tensor(rates[:3]), eps=0.01, weight_decay=0.5, clip=clip, scale_loss=scale_loss)
    matrices = [twin[0].weight, twin[2].weight]
    others = [twin[0].bias, *twin[1].parameters(), twin[2].bias]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    theirs = torch.optim.AdamW(groups, eps=0.01, foreach=False)
    for rate, x in zip(rates, torch.randn(4, 5, 6, device=device), strict=True):
        theirs.zero_grad()
        twin(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), clip or math.inf)
        for group in theirs.param_groups:
            group["lr"] = rate
        theirs.step()
        assert update(ours, model, x) == pytest.approx([rate, norm.item(), 0], rel=1e-5)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("clip", [0, 1])
def test_one_bad_gradient_moves_no_weight_moment_or_schedule(device, bad, clip):
    model, x = small(device), torch.randn(5, 6, device=device)
    optimizer = gpt1.AdamW(model, torch.tensor([0.5, 0.25, 0.125]), clip=clip)
    update(optimizer, model, x)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    model[1].bias.grad[3] = bad
    assert optimizer.step()[2] == 1
    assert_close([model.state_dict(), optimizer.state_dict()], before, rtol=0, atol=0)
    assert update(optimizer, model, x)[::2] == [0.25, 0]


@pytest.mark.usefixtures("backend")
def test_the_loss_scale_halves_on_overflow_and_doubles_after_a_clean_streak(device, monkeypatch):
    monkeypatch.setattr("gpt1_kernels.ops.adamw.state.GROWTH_INTERVAL", 3)
    model, x = small(device), torch.randn(5, 6, device=device)
    optimizer, scales = gpt1.AdamW(model, scale_loss=True), []
    for factor in [1, 1, math.inf, 1, 1, 1, 1]:
        update(optimizer, model, x, factor)
        scales.append(math.log2(optimizer.scale))
    assert scales == [16, 16, 15, 15, 15, 16, 16]


@pytest.mark.usefixtures("backend")
def test_frozen_and_unused_parameters_stay(device):
    model, x = small(device), torch.randn(5, 6, device=device)
    model[0].requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    update(gpt1.AdamW(model, 0.1), model[:2], x)
    assert {name for name, now in model.state_dict().items() if not now.equal(before[name])} == {"1.weight", "1.bias"}


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(ValueError, match="no parameter"):
        gpt1.AdamW(small("cpu").requires_grad_(False))


def test_a_loaded_state_continues_exactly(device):
    model, x, rates = small(device), torch.randn(5, 6, device=device), torch.tensor([0.1, 0.2])
    optimizer = gpt1.AdamW(model, rates)
    update(optimizer, model, x)
    twin = copy.deepcopy(model)
    loaded = gpt1.AdamW(twin, rates)
    loaded.load_state_dict(optimizer.state_dict())
    assert update(loaded, twin, x) == update(optimizer, model, x)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scale_loss", [False, True])
def test_a_step_reads_no_value(scale_loss, monkeypatch):
    """Meta tensors hold no values, so any read of one raises. PyTorch has no meta form of the fused kernel itself."""
    launches = []
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *tensors, **settings: launches.append(settings))
    model = small("meta")
    optimizer = gpt1.AdamW(model, torch.tensor([0.1, 0.2]), scale_loss=scale_loss)
    optimizer.backward(model(torch.empty(5, 6, device="meta")).sum())
    report = optimizer.step()
    assert [launch[name].is_meta for launch in launches for name in ("lr", "grad_scale", "found_inf")] == [True] * 6
    with pytest.raises(RuntimeError):
        report[0].item()


@pytest.mark.usefixtures("backend")
def test_groups_a_scheduler_and_a_grad_scaler_act_as_on_pytorchs_adamw(device):
    model, data, results = small(device), torch.randn(4, 5, 6, device=device), []
    for kind, extra in (gpt1.AdamW, {"clip": 0}), (torch.optim.AdamW, {}):
        twin = copy.deepcopy(model)
        groups = [
            {"params": twin[0].parameters(), "lr": 0.1, "weight_decay": 0.5, "betas": (0.5, 0.8)},
            {"params": twin[1].parameters(), "weight_decay": 0},
        ]
        optimizer, scaler = kind(groups, lr=0.02, eps=0.01, **extra), torch.amp.GradScaler(device.type)
        optimizer.add_param_group({"params": twin[2].parameters(), "weight_decay": 0.2})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02, 0.05], total_steps=8)
        for factor, x in zip([1, math.inf, 1, 1], data, strict=True):
            optimizer.zero_grad()
            scaler.scale(twin(x).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        results.append(twin.state_dict())
    assert_close(*results)


def test_a_module_and_its_parameters_train_alike_and_a_closure_gives_its_loss(device):
    model, x = small(device), torch.randn(5, 6, device=device)
    twin = copy.deepcopy(model)
    update(gpt1.AdamW(model, 0.1, weight_decay=0.5), model, x)

    def closure():
        (loss := twin(x).square().mean()).backward()
        return loss

    assert gpt1.AdamW(twin.parameters(), 0.1, weight_decay=0.5).step(closure).grad_fn is not None
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("backend")
def test_a_layer_that_is_unfrozen_later_trains_from_its_own_first_step(device):
    model, x = small(device), torch.randn(5, 6, device=device)
    model[0].requires_grad_(False)
    optimizer = gpt1.AdamW(model, 0.1, eps=1e-20, weight_decay=0)
    update(optimizer, model, x)
    before = model[0].requires_grad_().weight.detach().clone()
    update(optimizer, model, x)
    assert_close((model[0].weight - before).abs(), torch.full_like(before, 0.1))  # as every first Adam step is
    optimizer.zero_grad()
    assert model[0].weight.grad is None
    loaded = gpt1.AdamW(small(device))
    loaded.load_state_dict(optimizer.state_dict())
    assert_close(loaded.state_dict(), optimizer.state_dict(), rtol=0, atol=0)


def test_a_loss_scale_that_was_never_applied_is_an_error():
    model = small("cpu")
    optimizer = gpt1.AdamW(model, scale_loss=True)
    model(torch.randn(5, 6)).sum().backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.backward\(loss\)"):
        optimizer.step()


@pytest.mark.parametrize("saver", [gpt1.AdamW, torch.optim.AdamW])
def test_a_state_in_pytorchs_layout_continues(saver, tmp_path):
    model, x = small("cpu"), torch.randn(5, 6)

    def step(optimizer, model):
        optimizer.zero_grad()
        model(x).square().mean().mul(0.01).backward()
        optimizer.step()

    saved = saver(model.parameters(), lr=0.1, weight_decay=0)
    step(saved, model)
    torch.save(saved.state_dict(), tmp_path / "state.pt")
    twin = copy.deepcopy(model)
    loaded = gpt1.AdamW(twin.parameters())
    loaded.load_state_dict(torch.load(tmp_path / "state.pt"))
    step(saved, model)
    step(loaded, twin)
    assert loaded.applied == 2
    assert_close(twin.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="size of optimizer's group"):
        gpt1.AdamW(twin[0].parameters()).load_state_dict(saved.state_dict())


@pytest.mark.parametrize("layout", ["flat", "pytorch", "pickled"])
def test_what_the_release_stored_goes_on(layout):
    """Commit ed14c2c wrote each after an update, a skipped one and another, with the next update's result."""
    saved = torch.load(Path(__file__).with_name("released_optimizers.pt"), weights_only=False)[layout]
    model, optimizer = saved["model"], saved["optimizer"]
    if layout != "pickled":
        optimizer = gpt1.AdamW(model, torch.tensor([0.1, 0.2, 0.3, 0.4]), weight_decay=0.5, scale_loss=True)
        optimizer.load_state_dict(saved["optimizer"])
    assert update(optimizer, model, saved["x"]) == pytest.approx(saved["report"].tolist())
    assert_close(model.state_dict(), saved["after"])
    assert (optimizer.applied, optimizer.scale) == (3, 32_768)


class Twin:
    """Parameters and an optimizer, ours or PyTorch's, that take the same actions as the other twin."""

    SHAPES = (3, 4), (5,), (2, 2), (), (4, 3), (6,)

    def __init__(self, kind, device, clip, seed):
        self.kind, self.clip, self.draw = kind, clip, random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.params = [nn.Parameter(self.normal(shape, device)) for shape in self.SHAPES]
        self.optimizer = self.build([self.params[:2], self.params[2:3]])

    def normal(self, shape, device):
        return torch.randn(shape, generator=self.generator).to(device)

    def build(self, groups):
        groups = [{"params": list(params), "weight_decay": 0.1} for params in groups]
        # A large epsilon, or Adam would hide the size of the gradient, and so a wrong clip.
        return self.kind(groups, 0.05, (0.8, 0.9), 0.1, **{"clip": self.clip} if self.kind is gpt1.AdamW else {})

    def held(self):
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def step(self):
        for param in self.held():
            grad = self.normal(param.shape[::-1], param.device).t()  # with other strides than its parameter
            param.grad = self.draw.choice([grad, grad.contiguous(), grad.contiguous(), None])
        if self.kind is gpt1.AdamW:
            before = copy.deepcopy([param.grad for param in self.params])
            self.optimizer.step()
            assert_close([param.grad for param in self.params], before, rtol=0, atol=0)
        else:
            nn.utils.clip_grad_norm_(self.held(), self.clip or math.inf)
            self.optimizer.step()

    def edit_a_group(self):
        value = self.draw.uniform(0.01, 0.5)
        edits = [{"lr": value}, {"lr": torch.tensor(value)}, {"betas": (value, 0.7)}, {"eps": value}]
        self.draw.choice(self.optimizer.param_groups).update(self.draw.choice([*edits, {"weight_decay": value}]))

    def add_a_group(self):
        spare = [param for param in self.params if param not in set(self.held())]
        self.optimizer.add_param_group({"params": spare[: self.draw.randint(0, 2)], "weight_decay": 0.3})

    def drop_a_group(self):
        if len(self.optimizer.param_groups[-1]["params"]) and len(self.optimizer.param_groups) > 1:
            for param in self.optimizer.param_groups.pop(0)["params"]:
                self.optimizer.state.pop(param, None)

    def reorder(self):
        self.draw.shuffle(self.draw.choice(self.optimizer.param_groups)["params"])

    def forget(self):
        self.optimizer.state.pop(self.draw.choice(self.params), None)
        if self.draw.random() < 0.3:
            self.optimizer.state.clear()

    def save_and_load(self):
        """Into a new optimizer, by way of either kind."""
        groups = [group["params"] for group in self.optimizer.param_groups]
        for optimizer in self.draw.choice([gpt1.AdamW, torch.optim.AdamW])([{"params": g} for g in groups]), None:
            torch.save(self.optimizer.state_dict(), file := io.BytesIO())
            self.optimizer = optimizer or self.build(groups)
            self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for group in self.optimizer.param_groups:
            group["foreach"] = False  # on a GPU, PyTorch's default refuses a tensor as the learning rate

    def go_back(self):
        saved = copy.deepcopy(self.optimizer.state_dict())
        self.step()
        self.optimizer.load_state_dict(saved)

    def be_copied(self):
        self.params, self.optimizer = copy.deepcopy((self.params, self.optimizer))

    def outcome(self):
        states = [self.optimizer.state.get(param, {}) for param in self.params]
        return self.params, [{name: value.cpu() for name, value in state.items()} for state in states]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_steps_edits_saves_and_loads_equals_pytorchs(device, seed):
    ours, theirs = (Twin(kind, device, seed % 2, seed) for kind in (gpt1.AdamW, torch.optim.AdamW))
    others = ["edit_a_group", "add_a_group", "drop_a_group", "reorder", "forget", "go_back", "be_copied"]
    actions = random.Random(seed).sample(["step"] * 8 + ["edit_a_group", "save_and_load"] * 2 + others, 19)
    for count, action in enumerate(["save_and_load", *actions, "step"]):
        getattr(ours, action)()
        getattr(theirs, action)()
        assert_close(ours.outcome(), theirs.outcome(), msg=lambda text, done=actions[:count]: f"{done}: {text}")


@pytest.mark.usefixtures("backend")
def test_a_parameter_with_strides_updates_only_its_own_elements(device):
    big = torch.randn(4, 6, device=device)
    results = []
    for kind, extra in (gpt1.AdamW, {"clip": 0}), (torch.optim.AdamW, {}):
        results.append(big.clone())
        param = nn.Parameter(results[-1][:, :2])
        optimizer = kind([param], 0.1, eps=0.1, **extra)
        for _ in range(2):
            param.grad = big[:, 2:4].contiguous()
            optimizer.step()
    assert_close(*results)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("steps_before", [0, 1])
def test_the_model_may_change_its_dtype(device, steps_before):
    model, x = small(device), torch.randn(5, 6, device=device)
    optimizer = gpt1.AdamW(model, 0.05)
    for _ in range(steps_before):
        update(optimizer, model, x)
    model, x = model.to(torch.bfloat16), x.bfloat16()
    before = model(x).square().mean()
    for _ in range(4):
        update(optimizer, model, x)
    assert model(x).square().mean() < before / 2


@pytest.mark.usefixtures("backend")
def test_a_parameter_that_has_outgrown_its_state_is_refused(device):
    model = nn.Linear(6, 2, bias=False, device=device)
    optimizer, x = gpt1.AdamW(model), torch.randn(5, 6, device=device)
    update(optimizer, model, x)
    saved, model.weight.data = optimizer.state_dict(), torch.ones(9, 6, device=device)
    for use in lambda: update(optimizer, model, x), lambda: gpt1.AdamW(model).load_state_dict(saved):
        with pytest.raises(ValueError, match=r"shape \[9, 6\], but its exp_avg has \[2, 6\]"):
            use()


@pytest.mark.usefixtures("backend")
def test_an_empty_group_and_pytorchs_options_are_taken(device):
    model, x = small(device), torch.randn(5, 6, device=device)
    groups = [{"params": []}, {"params": model.parameters()}]
    optimizer = gpt1.AdamW(groups, torch.tensor(0.5), fused=True, foreach=None, capturable=True, amsgrad=False)
    assert update(optimizer, model, x)[::2] == [0.5, 0] and len(optimizer.state) == 6
    with pytest.raises(TypeError, match="momentum"):
        gpt1.AdamW(model, momentum=0.9)


@pytest.mark.usefixtures("backend")
def test_finite_fp16_gradients_whose_norm_is_past_fp16_are_applied(device):
    param = nn.Parameter(torch.zeros(100, 100, dtype=torch.float16, device=device))
    param.grad = torch.full_like(param, 1000)
    assert gpt1.AdamW([param], 0.5).step().tolist() == pytest.approx([0.5, 100_000, 0], rel=1e-5)
    assert_close(param.detach(), torch.full_like(param, -0.5))


def test_pytorchs_state_goes_on_decaying_its_biases():
    model, x = small("cpu"), torch.randn(5, 6)
    twin, theirs = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
    ours = gpt1.AdamW(twin, clip=0)
    ours.load_state_dict(theirs.state_dict())
    update(ours, twin, x)
    model(x).square().mean().backward()
    theirs.step()
    assert_close(twin.state_dict(), model.state_dict())


def test_a_loss_scale_is_not_loaded_where_no_loss_is_scaled():
    model, x = small("cpu"), torch.randn(5, 6)
    scaled, unscaled = gpt1.AdamW(model, 0, scale_loss=True), gpt1.AdamW(model, 0)
    report = update(scaled, model, x)
    unscaled.load_state_dict(scaled.state_dict())
    assert update(unscaled, model, x) == pytest.approx(report)


@pytest.mark.parametrize("flatten", [False, True])
def test_the_distributed_checkpoints_functions_and_the_state_dicts_hooks(flatten):
    from torch.distributed.checkpoint import state_dict as dcp

    model, x, calls = small("cpu"), torch.randn(5, 6), []
    saved = gpt1.AdamW(model, torch.tensor([0.1, 0.2, 0.3]), scale_loss=True)
    for factor in (1, math.inf):
        update(saved, model, x, factor)
    twin = copy.deepcopy(model)
    loaded, options = gpt1.AdamW(twin, scale_loss=True), dcp.StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved.register_state_dict_pre_hook(lambda *_: calls.append("saving"))
    saved.register_state_dict_post_hook(lambda *_: calls.append("saved"))
    loaded.register_load_state_dict_pre_hook(lambda *_: calls.append("loading"))
    loaded.register_load_state_dict_post_hook(lambda optimizer: calls.append(optimizer.scale.item()))
    state = dcp.get_optimizer_state_dict(model, saved, options=options)
    dcp.set_optimizer_state_dict(twin, loaded, state, options=options)
    assert calls == ["saving", "saved", "loading", 32_768]
    assert update(loaded, twin, x) == update(saved, model, x)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("backend")
def test_a_compiled_function_may_take_the_step(device):
    model, x = small(device), torch.randn(5, 6, device=device)
    twin = copy.deepcopy(model)
    plain, compiled = gpt1.AdamW(model, 0.1), gpt1.AdamW(twin, 0.1)
    compiled.step = torch.compile(compiled.step, backend="eager")
    assert [update(compiled, twin, x) for _ in range(3)] == [update(plain, model, x) for _ in range(3)]


def test_a_plateau_schedulers_rate_comes_back():
    model = small("cpu")
    saved, loaded = gpt1.AdamW(model, 1.0), gpt1.AdamW(model, 1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(saved, factor=0.5, patience=0)
    for loss in (1.0, 2.0):
        scheduler.step(loss)
    loaded.load_state_dict(saved.state_dict())
    assert update(loaded, model, torch.randn(5, 6))[0] == 0.5


@pytest.mark.parametrize("name", ["amsgrad", "maximize"])
def test_a_setting_that_nothing_would_read_is_refused(name):
    params = list(small("cpu").parameters())
    with pytest.raises(ValueError, match=f"{name}=True"):
        gpt1.AdamW([{"params": params, name: True}])
    with pytest.raises(ValueError, match=f"{name}=True"):
        gpt1.AdamW(params).load_state_dict(torch.optim.AdamW(params, **{name: True}).state_dict())


def test_a_copied_optimizer_goes_on_alone():
    model, x = small("cpu"), torch.randn(5, 6)
    optimizer = gpt1.AdamW(model, 0.1)
    update(optimizer, model, x)
    twin, copied = copy.deepcopy([model, optimizer])
    assert update(copied, twin, x) == update(optimizer, model, x) and optimizer.applied == 2
    assert_close(copied.state_dict(), optimizer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": math.nan}, {"clip": -1}], ids=str)
def test_a_bad_setting_is_refused(bad):
    with pytest.raises(ValueError, match="it must be"):
        gpt1.AdamW(small("cpu"), **bad)


def test_the_schedules():
    cosine = Recipe(steps=6, lr=1, warmup=2).rates()
    assert cosine.tolist() == pytest.approx([0.5, 1, 1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5])
    assert Recipe(steps=4, lr=1, warmup=0, schedule="linear").rates().tolist() == [1, 0.75, 0.5, 0.25]
    assert Recipe(steps=2, lr=1, warmup=4).rates().tolist() == [0.25, 0.5]


def test_the_gpt1_preset_is_the_papers_recipe():
    paper, recipe = PRESETS["gpt1"], Recipe(steps=1)
    assert (paper.config, paper.batch_size, paper.epochs) == (gpt1.Config(), 64, 100)
    assert (paper.lr, paper.warmup, recipe.schedule) == (2.5e-4, 2000, "cosine")
    assert (recipe.beta1, recipe.beta2, recipe.eps, recipe.weight_decay) == (0.9, 0.999, 1e-8, 0.01)
