"""Every private name of PyTorch's or Triton's that either package uses. After an upgrade, look here first.

Each is looked up when it is called, never at import, so losing one breaks only what uses it.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Function = TypeVar("_Function", bound=Callable[..., Any])

# PyTorch: tensors and modes


def no_autocast() -> contextlib.AbstractContextManager[Any]:
    """`torch.autocast(enabled=False)` costs as much as a launch."""
    return torch._C._DisableAutocast()


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def copy_in_one_launch(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def current_gpu() -> int:
    """`torch.cuda.current_device` less its Python. CUDA must have started."""
    return torch._C._cuda_getDevice()


def gpu_allocator() -> Callable[..., Tensor]:
    """Inductor's way past the dispatcher. It takes a shape, strides and a dtype."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's test, in C++, that distinct tensors are like these in all but their values and addresses."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    return torch.utils._pytree.tree_flatten(tree)


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(kind, function, tree)


def is_fake(tensor: Tensor) -> bool:
    return type(tensor) is torch._subclasses.FakeTensor or tensor.is_meta


def version_of(tensor: Tensor) -> tuple[int, int]:
    """Its address, and how often autograd has seen it written. A tensor made in inference mode keeps no count."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap`, or `is_grads_batched=True`, hides a batch axis in this tensor."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """Ops keep no account of views and versions, as inside a custom op. For code that writes only to its own tensors.

    A dispatch mode sees those tensors too: selective checkpointing learns from their versions that one has changed.
    """
    return contextlib.nullcontext() if in_dispatch_mode() else torch._C._AutoDispatchBelowADInplaceOrView()


def is_last_backward() -> bool:
    """Whether this backward pass will free the graph, so that nothing reads its saved tensors again."""
    return not torch.compiler.is_compiling() and not torch._C._autograd._get_current_graph_task_keep_graph()


def in_func_transform() -> bool:
    """Whether this runs under `torch.func.vmap`, `grad` or their kin."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def constant_when_compiling(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def enter_capture(generator: torch.Generator) -> None:
    """From torch 2.14 a generator sets itself up, with a host sync, at its first draw in a capture. Draw nothing."""
    if hasattr(generator, "philox_state"):
        generator.philox_state(0)


def abandon_capture(device: int, pool: Any) -> None:
    """torch 2.11 keeps allocating for a capture that the driver has refused, and never frees that memory."""
    with contextlib.suppress(RuntimeError):  # the first call raises where PyTorch has done this itself
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


def stop_timing(replica: nn.parallel.DistributedDataParallel) -> None:
    """DDP times every hundredth forward pass with host syncs, which would break a capture."""
    replica._set_ddp_runtime_logging_sample_rate(2**31 - 1)


# PyTorch: modules


def has_hooks(module: nn.Module, *, harmless: str | None = None) -> bool:
    """Whether calling this module runs anything besides its class's `forward`, global hooks apart.

    Forward hooks whose function is named `harmless` do not count.
    """
    own = module.__dict__  # a Module's attributes are slow to read, and a step asks this of 150 modules
    if own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"] or "forward" in own:
        return True
    hooks = own["_forward_hooks"]
    return bool(hooks) and any(getattr(hook, "__name__", "") != harmless for hook in hooks.values())


def has_global_hooks() -> bool:
    module = nn.modules.module
    forward = module._global_forward_hooks or module._global_forward_pre_hooks
    return bool(forward or module._global_backward_hooks or module._global_backward_pre_hooks)


def children(module: nn.Module) -> dict[str, Any]:
    """By name. As attributes they go through `Module.__getattr__`, which is slow enough to show in a step."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    """A module's own, by name, as quickly. A replica under `DataParallel` holds plain tensors in their place."""
    return module._parameters or module.__dict__


class TiedModule(nn.Module):
    """Keeps two parameters tied through `to_empty` and `load_state_dict(assign=True)`, which would part them."""

    def is_tied(self) -> bool:
        raise NotImplementedError

    def tie_weights(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_tied = self.is_tied()
        super()._apply(fn, recurse)
        if was_tied and not self.is_tied():
            self.tie_weights()
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        was_tied = self.is_tied()
        result = super().load_state_dict(*args, **kwargs)
        if was_tied and not self.is_tied():
            self.tie_weights()
        return result


# Triton

DIRECT_LAUNCH_VERSIONS = ((3, 6), (3, 8))  # those on which the launch below has been compared with Triton's own


def direct_launcher(compiled: Any, grid: tuple[int, ...], constants: Sequence[int]) -> Callable[[Sequence[Any]], None]:
    """Repeats a launch of a compiled kernel by calling Triton's launcher in C, as Inductor does.

    Triton's public call, `compiled[grid](...)`, takes over on another version or driver, for a kernel that needs
    scratch memory, and while a profiler hooks launches.
    """
    import triton

    def public(args: Sequence[Any]) -> None:
        compiled[grid](*args, *constants)

    version, run = tuple(map(int, triton.__version__.split(".")[:2])), compiled.run
    if version not in DIRECT_LAUNCH_VERSIONS or type(run).__name__ != "CudaLauncher":
        return public
    if run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False):
        return public
    driver, knobs, launch = triton.runtime.driver.active, triton.knobs.runtime, run.launch
    current_stream, device = driver.get_current_stream, driver.get_current_device()
    function = compiled.function, run.launch_cooperative_grid, run.launch_pdl
    no_scratch, unhooked = (None, None), (compiled.packed_metadata, None, None, None)
    takes_a_tuple = version >= (3, 8)
    fixed: tuple[Any, ...]
    if takes_a_tuple:
        fixed = *function, *unhooked, *no_scratch, run.arg_annotations, run.kernel_signature
    else:
        fixed = *function, *no_scratch, *unhooked

    def direct(args: Sequence[Any]) -> None:
        if getattr(knobs.launch_enter_hook, "calls", knobs.launch_enter_hook):
            public(args)
        elif takes_a_tuple:
            launch(*grid, current_stream(device), *fixed, (*args, *constants))
        else:
            launch(*grid, current_stream(device), *fixed, *args, *constants)

    return direct


def interpreter_internals() -> tuple[Any, Any]:
    """The interpreter's classes for its instructions and for its values."""
    from triton.runtime import interpreter

    return interpreter.InterpreterBuilder, interpreter.TensorHandle


def patch_language_once_a_launch() -> None:
    """The interpreter swaps in its own `tl` again at every call between jitted functions: most of its time."""
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def patch_once(function: Callable[..., Any]) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
