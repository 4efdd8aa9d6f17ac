"""Every use of a private torch API outside nn.Module's own hooks, each pinned by a test."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from types import CodeType
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor, _weights_only_unpickler, nn
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree
from torch.utils.data._utils.collate import default_collate_fn_map

F = TypeVar("F", bound=Callable[..., Any])

PYTREE_NODES = _pytree.SUPPORTED_NODES
register_pytree_node = _pytree.register_pytree_node
AttributeKey = _pytree.GetAttrKey
SequenceKey = _pytree.SequenceKey
COLLATE_FUNCTIONS = default_collate_fn_map
copy_all = torch._foreach_copy_


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import all of torch._dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def skip_frames_of(code: CodeType) -> None:
    """Keep torch.compile from compiling `code` on its own. It may still inline it.

    This is `torch._dynamo.eval_frame.skip_code`, without the import of all of torch._dynamo. On a
    torch that has neither hook it does nothing, so that this package can still be imported.
    """
    hook: Any = getattr(torch._C._dynamo, "eval_frame", None)
    if hasattr(hook, "set_code_exec_strategy"):
        actions = hook._FrameAction
        hook.set_code_exec_strategy(code, hook._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    elif hasattr(hook, "skip_code"):  # torch 2.6
        hook.skip_code(code)


def shared_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor in shared memory. `empty(...).share_memory_()` would copy."""
    storage = torch.UntypedStorage._new_shared(prod(shape) * dtype.itemsize)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape)


def default_safe_globals() -> dict[str, Any]:
    """The globals that `torch.load(weights_only=True)` allows by default, by dotted name."""
    return dict(_weights_only_unpickler._get_allowed_globals())


def load_pickled_storage(file: BinaryIO, pickle_module: object) -> Any:
    """Load the bytes that a tensor's storage is pickled as, with `pickle_module`'s unpickler.

    `torch.load` would run a TorchScript archive that stood in the storage's place.
    """
    return torch.serialization._legacy_load(file, None, pickle_module, encoding="utf-8")  # type: ignore[no-untyped-call]


def is_in_dispatch_mode() -> bool:
    """Whether a mode, such as FakeTensorMode, decides what this thread's operations return."""
    return bool(torch._C._len_torch_dispatch_stack())


def is_backward_partial() -> bool:
    """Whether the running backward pass has `inputs`, as that of `autograd.grad` has."""
    return not torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else this one."""
    return tensor if tensor._base is None else tensor._base


def coo_components(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values. The public accessors need it to be coalesced."""
    return tensor._indices(), tensor._values()


def tensors_in(module: nn.Module, table: str) -> Iterator[Tensor]:
    """The tensors in one `table`, such as "_buffers", of `module` and its submodules.

    Unlike `module.parameters()` or `.buffers()`, this is cheap when only the first is wanted.
    """
    pending = [iter((module,))]
    while pending:
        for child in pending[-1]:
            if child is not None:
                for tensor in getattr(child, table, {}).values():
                    if tensor is not None:
                        yield tensor
                pending.append(iter(child._modules.values()))  # type: ignore[arg-type]
                break
        else:
            pending.pop()


def is_replica(module: nn.Module) -> bool:
    """Whether `module` is one of the copies that DataParallel makes for a forward pass."""
    return "_is_replica" in module.__dict__


def module_tables(module: nn.Module) -> tuple[str, ...]:
    """The names of the dicts in which `module` holds its parameters and its buffers.

    A DataParallel replica holds its parameters under another name.
    """
    return ("_former_parameters" if is_replica(module) else "_parameters", "_buffers")


def fsdp_input_dtype(fsdp: Any) -> torch.dtype | None:
    """The dtype that a `FullyShardedDataParallel` is about to cast its inputs to, if any."""
    policy = fsdp.mixed_precision
    casts = policy.cast_forward_inputs or (policy.cast_root_forward_inputs and fsdp.check_is_root())
    return (
        policy.param_dtype if casts and (fsdp.training or not fsdp._use_full_prec_in_eval) else None
    )


def fully_shard_input_target(module: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """Where `fully_shard` is about to move a module's inputs, and what it will cast them to."""
    state = module._get_fsdp_state()
    # Only the root moves its inputs. `_is_root` is None until the first forward pass.
    moves = state._is_root is not False and state._device.type != "cpu"
    policy = state._mp_policy
    return (
        state._device if moves else None,
        policy.param_dtype if policy.cast_forward_inputs else None,
    )


def register_fully_shard_pre_hook(module: Any, hook: Callable[..., None]) -> None:
    """Run `hook` before `fully_shard` handles the module's inputs. A second call does nothing.

    A method from `register_fsdp_forward_method` bypasses the module's hooks and calls FSDP's
    `_pre_forward` directly, so that is wrapped too.
    """
    if hook in module._forward_pre_hooks.values():
        return
    module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    state = module._get_fsdp_state()
    pre_forward = state._pre_forward

    def before_a_method(*arguments: Any) -> Any:
        hook(*arguments)
        return pre_forward(*arguments)

    state._pre_forward = before_a_method


def register_flatten_spec(cls: type, flatten: Callable[[Any], list[Any]]) -> None:
    """Before torch 2.8, an exported module flattens its inputs through this second registry."""
    fx_pytree.register_pytree_flatten_spec(cls, lambda obj, _: flatten(obj))
