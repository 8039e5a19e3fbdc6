"""AdamW with its schedule, clipping and loss scale on the device, so that a step never waits for the host."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_FIRST_SCALE = 65_536.0
_GROWTH_INTERVAL = 2000  # finite updates in a row before the loss scale doubles


class AdamW:
    """PyTorch's fused AdamW, which divides the gradients by one number as it reads them: that clips and unscales.

    `lr` is one rate, or a table of them indexed by the count of applied updates. An update with a non-finite gradient
    is skipped: weights, moments and schedule stay where they are. Biases and gains are not decayed. All the state is
    allocated here and updated in place, so a CUDA graph can capture a step.

        optimizer.zero_grad()
        optimizer.backward(loss)
        optimizer.step()
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor = 2.5e-4,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip: float = 1.0,
        scale_loss: bool = False,
    ) -> None:
        self.betas, self.eps, self.weight_decay, self.clip, self.scale_loss = betas, eps, weight_decay, clip, scale_loss
        self.params = {name: param for name, param in model.named_parameters() if param.requires_grad}
        if not self.params:
            raise ValueError("the model has no parameter that requires a gradient")
        device = next(iter(self.params.values())).device
        self.rates = torch.as_tensor(lr, dtype=torch.float32, device=device).flatten()
        self.applied = torch.zeros((), dtype=torch.int64, device=device)
        self.scale = torch.full((), _FIRST_SCALE if scale_loss else 1.0, device=device)
        self.streak = torch.zeros_like(self.applied)
        self.exp_avg = {name: torch.zeros_like(param) for name, param in self.params.items()}
        self.exp_avg_sq = {name: torch.zeros_like(param) for name, param in self.params.items()}
        self.steps = {name: torch.zeros((), device=device) for name in self.params}

    def zero_grad(self) -> None:
        for param in self.params.values():
            param.grad = None

    def backward(self, loss: Tensor) -> None:
        (loss * self.scale if self.scale_loss else loss).backward()

    @torch.no_grad()
    def step(self) -> Tensor:
        """Update, and return [the rate, the gradient's norm before clipping, 1 if skipped else 0] on the device."""
        grads = {name: param.grad for name, param in self.params.items() if param.grad is not None}
        norm = nn.utils.get_total_norm(list(grads.values())).float() / self.scale
        finite = norm < torch.inf
        skipped = (~finite).float()
        divisor = self.scale * (norm / self.clip).clamp(min=1) if self.clip else self.scale
        rate = self.rates.take(self.applied.clamp(max=len(self.rates) - 1))
        for decays in (True, False):
            names = [name for name, grad in grads.items() if (grad.ndim > 1) == decays]
            params: list[Tensor] = [self.params[name] for name in names]
            adamw(
                params,
                [grads[name] for name in names],
                [self.exp_avg[name] for name in names],
                [self.exp_avg_sq[name] for name in names],
                [],
                [self.steps[name] for name in names],
                fused=True,
                grad_scale=divisor,
                found_inf=skipped,
                amsgrad=False,
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=rate,
                weight_decay=self.weight_decay if decays else 0.0,
                eps=self.eps,
                maximize=False,
            )
        self.applied += finite
        if self.scale_loss:
            self.streak.add_(1).mul_(finite)
            self.scale *= torch.where(finite, torch.where(self.streak % _GROWTH_INTERVAL == 0, 2.0, 1.0), 0.5)
        return torch.stack([rate, norm, skipped])

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors, not copies."""
        state = {"applied": self.applied, "scale": self.scale, "streak": self.streak}
        for kind in ("exp_avg", "exp_avg_sq", "steps"):
            state |= {f"{kind}.{name}": tensor for name, tensor in getattr(self, kind).items()}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
