"""From a model's modules to the arguments of `transformer_blocks`. They are read at each call, as hooks come and go.

Each `read_` function takes a module and the name of a child, and raises `Obstacle` if that child must be called.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpt1.model.adapters import is_lora_layer, read_adapter
from gpt1.model.config import ACTIVATIONS
from gpt1.model.plain import obstacle, obstacle_in, plain_type
from gpt1_kernels import BlockConfig, BlockParams, Norm, Projection, transformer_blocks
from gpt1_kernels.support import children, parameters

_IN_OUT: set[type] = set()
BlockArguments = tuple[BlockParams, BlockConfig]


class Obstacle(Exception):
    """Why the model's own modules must run."""


class Stack(NamedTuple):
    blocks: list[BlockParams]
    config: BlockConfig
    final_norm: Norm | None = None

    def run(self, x: Tensor, **options: Any) -> Tensor:
        return transformer_blocks(x, self.blocks, self.config, final_norm=self.final_norm, **options)


def read_stack(
    blocks: Iterable[nn.Module], read: Callable[[Any], BlockArguments], *, are_called: bool = False
) -> Stack | str:
    """What stands for these blocks, or why nothing can. If they `are_called` anyway, their own hooks do not matter."""
    params, configs = [], []
    if cause := obstacle():
        return cause
    try:
        for block in blocks:
            if not are_called and (cause := obstacle_in("a block", block)):
                return cause
            its_params, its_config = read(block)
            params.append(its_params)
            configs.append(its_config)
    except Obstacle as found:
        return found.args[0]
    if not configs or any(config != configs[0] for config in configs):
        return "the blocks' heads, activations, dropout rates or epsilons differ" if configs else "there is no block"
    return Stack(params, configs[0])


def read_gpt_block(block: nn.Module, *, afn: str, n_head: int | None = None) -> BlockArguments:
    """A block under GPT-1's names, which are also GPT-2's."""
    attn, mlp = read_part(block, "attn"), read_part(block, "mlp")
    ln_1, ln_2, eps = read_norms(block, "ln_1", block, "ln_2")
    qkv, attn_proj = read_projection(attn, "c_attn"), read_projection(attn, "c_proj")
    params = BlockParams(qkv, attn_proj, ln_1, read_projection(mlp, "c_fc"), read_projection(mlp, "c_proj"), ln_2)
    config = block_config(
        n_head=n_head or attn.n_head,
        afn=afn,
        eps=eps,
        attn_dropout_p=read_dropout(attn, "attn_dropout"),
        attn_proj_dropout_p=read_dropout(attn, "resid_dropout"),
        resid_dropout_p=read_dropout(mlp, "dropout"),
    )
    return params, config


def block_config(*, afn: str, attn_proj_dropout_p: float, resid_dropout_p: float, **settings: Any) -> BlockConfig:
    activation, approximate = ACTIVATIONS[afn]
    return BlockConfig(
        activation=activation,
        approximate=approximate,
        attn_proj_dropout_p=None if attn_proj_dropout_p == resid_dropout_p else attn_proj_dropout_p,
        resid_dropout_p=resid_dropout_p,
        **settings,
    )


def read_part(parent: nn.Module, name: str, kind: type | None = None) -> Any:
    module = children(parent).get(name)
    if cause := obstacle_in(name, module, kind):
        raise Obstacle(cause)
    return module


def in_out_type(module_type: type) -> None:
    """Declare a type to be a linear layer whose weight is [in, out]."""
    _IN_OUT.add(plain_type(module_type))


def read_projection(parent: nn.Module, name: str) -> Projection:
    module: Any = children(parent).get(name)
    lora = None
    if is_lora_layer(module):
        if isinstance(found := read_adapter(module), str):
            raise Obstacle(f"{name} {found}")
        lora, module = found, children(module)["base_layer"]
    transposed = type(module) not in _IN_OUT
    if cause := obstacle_in(name, module, nn.Linear if transposed else None):
        raise Obstacle(cause)
    held = parameters(module)
    weight = held.get("weight")
    if weight is None or hasattr(type(weight), "__tensor_flatten__"):  # quantized or sharded
        raise Obstacle(f"{name}'s weight is no ordinary parameter")
    return Projection(weight, held.get("bias"), lora, transposed)


def read_norm(parent: nn.Module, name: str) -> tuple[Norm, float]:
    """With its epsilon."""
    norm = read_part(parent, name, nn.LayerNorm)
    held = parameters(norm)
    return Norm(held["weight"], held.get("bias")), norm.eps


def read_norms(parent: nn.Module, name: str, other_parent: nn.Module, other_name: str) -> tuple[Norm, Norm, float]:
    """A block's two, and the epsilon that they share."""
    (first, eps), (second, other_eps) = read_norm(parent, name), read_norm(other_parent, other_name)
    if eps != other_eps:
        raise Obstacle("a block's two norms have different epsilons")
    return first, second, eps


def read_dropout(parent: nn.Module, name: str) -> float:
    return dropout_p(read_part(parent, name, nn.Dropout))


def dropout_p(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
