"""AdamW with its schedule, clipping and loss scale on the device, so that a step never waits for the host."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from gpt1.training.graph import before_each_replay, is_capturing_a_step
from gpt1.training.recipe import check_range
from gpt1_kernels.optim import Counters, Group, Slot, adamw_step, check_not_capturing

_FIRST_SCALE = 65_536.0
_MOMENTS = ("exp_avg", "exp_avg_sq")
# From the flat layout's names to PyTorch's. Older states in PyTorch's layout have these counters at the top.
_FLAT_COUNTERS = {"applied": "applied", "scale": "loss_scale", "streak": "streak"}
_FLAT_STATE = {"steps": "step", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with clipping and loss scaling built in. It reads nothing back, so a CUDA graph can hold it.

    An update with a non-finite gradient is skipped: weights, moments and a table of learning rates stay where they are.

    Args:
        model: A module, its parameters, or groups of them, all on one device.
        lr: A learning rate, which a scheduler may change. Or a tensor with one for each applied update, whose last
            value holds from then on.
        betas: The decay rates of the two moments.
        eps: Added to the second moment's root.
        weight_decay: Decoupled. Biases and gains are spared, except in a group that has a `weight_decay` of its own.
        clip: The limit on the norm of all the gradients together; 0 for none. `.grad` stays as it was.
        scale_loss: For fp16. Call `optimizer.backward(loss)` in place of `loss.backward()`. The scale starts at 65,536,
            halves when an update is skipped, and doubles after 2,000 in a row that are not.
        **options: PyTorch's `fused`, `foreach` and `capturable`, which change nothing here. Its `amsgrad`, `maximize`
            and `differentiable` must be false.
    """

    def __init__(
        self,
        model: nn.Module | ParamsT,
        lr: float | Tensor = 2.5e-4,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        clip: float = 1.0,
        scale_loss: bool = False,
        **options: bool | None,
    ) -> None:
        if unknown := options.keys() - {"fused", "foreach", "capturable", "amsgrad", "maximize", "differentiable"}:
            raise TypeError(f"AdamW() got an unexpected keyword argument {min(unknown)!r}")
        _refuse_unread_settings(options)
        check_range("clip", 0 if clip == torch.inf else clip, 0)
        self.clip, self.scale_loss = clip, scale_loss
        self._names = [name for name, _ in model.named_parameters()] if isinstance(model, nn.Module) else None
        self._has_scaled_a_loss = False
        scale = torch.tensor(_FIRST_SCALE if scale_loss else 1.0, dtype=torch.float32)
        self._counters = Counters(torch.tensor(0), steps=torch.zeros(0), loss_scale=scale, streak=torch.tensor(0))
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "decay_vectors": False}
        super().__init__(model.parameters() if isinstance(model, nn.Module) else model, defaults)
        if not any(param.requires_grad for param in self._all_params()):
            raise ValueError("the model has no parameter that requires a gradient")
        self._prepare_state(first_steps=False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        _refuse_unread_settings(settings)
        if isinstance(settings["lr"], int | float):
            check_range("lr", settings["lr"], 0)
        for name in ("eps", "weight_decay"):
            check_range(name, settings[name], 0)
        for beta in settings["betas"]:
            check_range("a beta", beta, 0, 0.9999999)
        super().add_param_group({"decay_vectors": "weight_decay" in param_group} | param_group | self._saved_counters())

    @property
    def applied(self) -> Tensor:
        """The count of updates that were not skipped."""
        return self._counters.applied

    @property
    def scale(self) -> Tensor:
        """The loss scale."""
        return self._counters.loss_scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._has_scaled_a_loss = False
        super().zero_grad(set_to_none)

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, after the loss scale if there is one."""
        self._has_scaled_a_loss = True
        (loss * self.scale if self.scale_loss else loss).backward()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. Returns [learning rate, gradient norm before clipping, 1 if skipped] on the device.

        Given a `closure`, it calls that first, and returns its loss instead, as PyTorch's optimizers do.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # The update is fused already, and finds its state by identity, which `torch.compile` cannot follow.
        report = (torch.compiler.disable(self._update) if torch.compiler.is_compiling() else self._update)()
        return report if closure is None else loss

    def _update(self) -> Tensor:
        # torch.distributed.checkpoint makes the state with a step of its own, whose learning rates are 0.
        if self.scale_loss and not self._has_scaled_a_loss and any(rates.any() for rates in self._learning_rates()):
            raise RuntimeError("with scale_loss=True, call optimizer.backward(loss) in place of loss.backward()")
        if (slots := self._slots()) is None:
            self._prepare_state(first_steps=True)
            slots = self._slots()
            assert slots is not None
        if capturing := is_capturing_a_step():
            before_each_replay(partial(self._prepare_replay, self._addresses(upload=False), self._settings()))
        parts = zip(slots, self._learning_rates(upload=not capturing), self._settings(), strict=True)
        groups = [Group(its_slots, rates, betas, eps, decay) for its_slots, rates, (betas, eps, decay, _) in parts]
        return adamw_step(groups, self._counters, clip=self.clip, scale_loss=self.scale_loss)

    def _all_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _saved_counters(self) -> dict[str, Tensor]:
        """Every group holds these, as PyTorch's tools keep no other part of a state than groups and parameters."""
        names = ("applied", "loss_scale", "streak") if self.scale_loss else ("applied",)
        return {name: getattr(self._counters, name) for name in names}

    def _slots(self) -> list[list[Slot]] | None:
        """Each group's parameters that have gradients; or None, if one's state is missing or has been changed."""
        slots: list[list[Slot]] = [[] for _ in self.param_groups]
        for group, its_slots in zip(self.param_groups, slots, strict=True):
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                state, (place, step) = self.state.get(param, {}), self._places.get(id(param), (0, None))
                if step is None or state.get("step") is not step:
                    return None
                mean, square = state["exp_avg"], state["exp_avg_sq"]
                fits = param.shape == mean.shape == square.shape and param.dtype == mean.dtype
                if not fits or param.device != mean.device:
                    return None
                its_slots.append(Slot(param, grad, mean, square, place, param.ndim > 1 or group["decay_vectors"]))
        return slots

    @torch.no_grad()
    def _prepare_state(self, first_steps: bool) -> None:
        """Put all state beside its parameters. With `first_steps`, make it for any that has a gradient and none yet.

        `self.state` is the truth, and anyone may edit it. Its step counts become views of one tensor, for the kernels.
        """
        everyone = self._all_params()
        params = [param for param in everyone if self.state.get(param) or (first_steps and param.grad is not None)]
        devices = {param.device for param in params or [param for param in everyone if param.requires_grad]}
        if len(devices) > 1:
            raise ValueError(f"the parameters are on {' and '.join(sorted(map(str, devices)))}; they must share one")
        device = devices.pop() if devices else self.applied.device
        check_not_capturing(device)
        _check_shapes(self.state)
        steps = torch.zeros(len(params), dtype=torch.float32, device=device)
        self._counters = Counters(*(counter.to(device) for counter in self._counters._replace(steps=steps)))
        self._places: dict[int, tuple[int, Tensor]] = {}  # by a parameter's id: its place in `steps`, and that view
        self._uploaded: dict[int, tuple[float, Tensor]] = {}  # by a group's index: its plain learning rate
        for place, param in enumerate(params):
            state, step = self.state[param], steps[place]
            state["step"] = step.copy_(torch.as_tensor(state["step"])) if "step" in state else step
            for name in _MOMENTS:
                state[name] = state[name].to(param.device, param.dtype) if name in state else torch.zeros_like(param)
            self._places[id(param)] = place, step
        for group in self.param_groups:
            group.update(self._saved_counters())

    def _learning_rates(self, upload: bool = True) -> list[Tensor]:
        """Each group's learning rates, on the device. An upload inside a capture would be repeated by every replay."""
        device, rates = self.applied.device, []
        for index, group in enumerate(self.param_groups):
            lr = group["lr"]
            if isinstance(lr, Real) or (isinstance(lr, Tensor) and lr.is_cpu and lr.numel() == 1):
                if index not in self._uploaded:
                    check_not_capturing(device)
                    self._uploaded[index] = torch.nan, torch.empty(1, dtype=torch.float32, device=device)
                value, buffer = self._uploaded[index]
                if upload and value != float(lr):
                    self._uploaded[index] = float(lr), buffer.fill_(float(lr))
                rates.append(buffer)
            else:
                if not (isinstance(lr, Tensor) and lr.device == device and lr.dtype == torch.float32):
                    check_not_capturing(device)
                group["lr"] = torch.as_tensor(lr, dtype=torch.float32, device=device).contiguous()
                rates.append(group["lr"].view(-1))
        return rates

    def _settings(self) -> list[tuple[tuple[float, ...], float, float, float]]:
        """What a graph holds as plain numbers, for each group."""
        groups = self.param_groups
        return [(tuple(map(float, each["betas"])), each["eps"], each["weight_decay"], self.clip) for each in groups]

    def _addresses(self, upload: bool) -> list[tuple[int, int, bool]]:
        """What a graph reads and writes."""
        params = self._all_params()
        moments = [state[name] for state in self.state.values() for name in _MOMENTS if name in state]
        tensors = *params, *moments, *self._counters, *self._learning_rates(upload)
        return [(tensor.data_ptr(), tensor.numel(), tensor.requires_grad) for tensor in tensors]

    def _prepare_replay(self, addresses: list[Any], settings: list[Any]) -> bool:
        """Upload the learning rates, and say whether the graph still works on this optimizer's tensors."""
        if self._addresses(upload=True) != addresses:
            return False
        if self._settings() != settings:  # a new capture for each change would be slower than no graph
            raise RuntimeError(
                "betas, eps, weight_decay or clip changed after the step became a CUDA graph. Call the GraphedStep's "
                "reset() after such a change, and give OneCycleLR cycle_momentum=False"
            )
        return True

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a copy of a state of this class or of `torch.optim.AdamW`, with its groups' settings.

        It also reads the flat layout of a run's checkpoint, which names the parameters and holds no settings.
        """
        saved = dict(state_dict) if "param_groups" in state_dict else self._unflatten(state_dict)
        counters = {new: state_dict[old] for old, new in _FLAT_COUNTERS.items() if old in state_dict}
        super().load_state_dict(saved | {"param_groups": [group | counters for group in saved["param_groups"]]})

    def _unflatten(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        if self._names is None:
            raise ValueError("this state names its parameters, so build the optimizer from the module: AdamW(model)")
        params = dict(zip(self._names, self._all_params(), strict=False))
        names = [key.removeprefix("steps.") for key in flat if key.startswith("steps.")]
        if unknown := [name for name in names if name not in params]:
            raise ValueError(f"the state has a parameter named {unknown[0]}, and the model has none")
        state = {id(params[name]): {new: flat[f"{old}.{name}"] for old, new in _FLAT_STATE.items()} for name in names}
        groups = [group | {"params": list(map(id, group["params"]))} for group in self.param_groups]
        return {"state": state, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch's would keep only the groups and their state."""
        ours = "clip", "scale_loss", "_names", "_has_scaled_a_loss", "_counters"
        return super().__getstate__() | {name: getattr(self, name) for name in ours}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """PyTorch's `load_state_dict` calls this too, between its two kinds of hook."""
        _check_shapes(saved["state"])
        for group in saved["param_groups"]:
            _refuse_unread_settings(group)
            group.setdefault("decay_vectors", True)  # as torch.optim.AdamW, whose group this is
        super().__setstate__(saved)
        for state in self.state.values():  # or the optimizer that they came from would go on sharing them
            state.update({name: state[name].clone() for name in _MOMENTS if name in state})
        counters = self.param_groups[0].copy()
        self._prepare_state(first_steps=False)
        if "_counters" not in saved:  # a pickle brings its own
            counters["applied"] = max([int(counters.get("applied", 0)), *self._counters.steps.tolist()])
            for name, counter in self._saved_counters().items():
                counter.copy_(torch.as_tensor(counters.get(name, counter)))


def flat_state(optimizer: AdamW) -> dict[str, Tensor]:
    """The live tensors of an optimizer that was built from a module, by name, as a run's checkpoint holds them."""
    named = zip(optimizer._names or (), optimizer._all_params(), strict=False)
    states = {name: optimizer.state[param] for name, param in named if optimizer.state.get(param)}
    flat = {f"{old}.{name}": state[new] for old, new in _FLAT_STATE.items() for name, state in states.items()}
    return flat | {old: getattr(optimizer._counters, new) for old, new in _FLAT_COUNTERS.items()}


def _check_shapes(states: Mapping[Any, Mapping[str, Tensor]]) -> None:
    for param, state in states.items():
        for name in _MOMENTS:
            if isinstance(param, Tensor) and name in state and (shape := state[name].shape) != param.shape:
                raise ValueError(f"a parameter has shape {list(param.shape)}, but its {name} has {list(shape)}")


def _refuse_unread_settings(group: Mapping[str, Any]) -> None:
    for name in ("amsgrad", "maximize", "differentiable", "clip"):
        if group.get(name):
            raise ValueError(f"{name}={group[name]} is not a setting that gpt1.AdamW's parameter groups can have")
