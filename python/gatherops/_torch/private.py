"""The one door to torch's private names. `make lint` refuses them anywhere else.

A name that this torch lacks raises `MissingNameError` when it is used. It never stops the import,
and never turns a check off.
"""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_F = TypeVar("_F", bound=Callable[..., Any])


class MissingNameError(RuntimeError):
    """This torch lacks a private name that a call needs."""


class _Missing:
    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise MissingNameError(
            f"gatherops needs {self._path}, which torch {torch.__version__} lacks; "
            "`python -m gatherops info` names the versions that have been tested"
        )

    __instancecheck__ = __rand__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self()


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return _Missing(path.replace(":", "."))


def _needs(*paths: str) -> Callable[[_F], _F]:
    """For a function that uses these names, and that Dynamo may have to trace."""

    def guard(function: _F) -> _F:
        missing: list[Any] = list(filter(is_missing, map(_find, paths)))
        return missing[0] if missing else function

    return guard


def is_missing(name: object) -> bool:
    """For a use at import, which must put its error off."""
    return isinstance(name, _Missing)


def require(name: object) -> None:
    """Raise the error that was put off."""
    if isinstance(name, _Missing):
        name()


# The dispatcher, and the modes that it is in.
DispatchKey = _find("torch._C:DispatchKey")
DispatchKeySet = _find("torch._C:DispatchKeySet")
ExcludeDispatchKeyGuard = _find("torch._C:_ExcludeDispatchKeyGuard")
DisableAutocast = _find("torch._C:_DisableAutocast")
included_dispatch_keys = _find("torch._C:_dispatch_tls_local_include_set")
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled")
is_function_mode_enabled = _find("torch._C:_is_torch_function_mode_enabled")
is_profiler_enabled = _find("torch._C:_autograd._profiler_enabled")
are_functorch_transforms_active = _find("torch._C:_are_functorch_transforms_active")
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")

# Autograd.
AutoDispatchBelowAutograd = _find("torch._C:_AutoDispatchBelowAutograd")
after_autograd_keyset = _find("torch._C:_after_autograd_keyset")
SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction")
compiled_autograd_key = _find("torch.autograd:Function._compiled_autograd_key")
enable_single_level_functions = _find(
    "torch._functorch.utils:enable_single_level_autograd_function"
)
is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled")
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
parse_to = _find("torch._C._nn:_parse_to")  # How `Module.to` reads its arguments.
increment_version = _find("torch._C:_increment_version")  # The public one takes twice as long.
saved_tensors_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
CreationMeta = _find("torch._C:_autograd.CreationMeta")
creation_meta = _find("torch._C:_autograd._get_creation_meta")

# Tensors, and checks in a graph.
FunctionalTensorMode = _find("torch._subclasses.functional_tensor:FunctionalTensorMode")
is_fake = _find("torch._subclasses.fake_tensor:is_fake")
has_storage = _find("torch._C:_has_storage")
current_raw_stream = _find("torch._C:_cuda_getCurrentRawStream")
assert_async = _find("torch:_assert_async")
assert_in_graph = _find("torch:_assert")
check = _find("torch:_check")
BatchNorm = _find("torch.nn.modules.batchnorm:_BatchNorm")

# Pytrees.
GetAttrKey = _find("torch.utils._pytree:GetAttrKey")
register_pytree_node = _find("torch.utils._pytree:register_pytree_node")
tree_leaves = _find("torch.utils._pytree:tree_leaves")

# These would import the whole compiler, so they are found when they are first used.
_OF_THE_COMPILER = {
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "install_guard": "torch._dynamo.guards:install_guard",
    "TensorProperty": "torch._dynamo.source:TensorProperty",
    "TensorPropertySource": "torch._dynamo.source:TensorPropertySource",
    "StorageOverlap": "torch._guards:StorageOverlap",
    "compute_overlapping_tensors": "torch._C:_dynamo.guards.compute_overlapping_tensors",
    "get_base": "torch._higher_order_ops.auto_functionalize:get_base",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
}


def __getattr__(name: str) -> Any:
    if name not in _OF_THE_COMPILER:
        raise AttributeError(name)
    return _find(_OF_THE_COMPILER[name])


@_needs("torch.autograd.forward_ad:_current_level")
def is_in_forward_ad() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return forward_ad._current_level >= 0


@_needs("torch.cpu:_is_amx_tile_supported")
def has_amx() -> bool:
    """Whether torch can use this processor's AMX."""
    return torch.cpu._is_amx_tile_supported()


@_needs("torch:Tensor._version")
def version_of(tensor: Tensor) -> int:
    """How many writes to its storage torch has counted."""
    return tensor._version


@_needs("torch:Tensor._is_view")
def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows it as a view of another tensor."""
    return tensor._is_view()


@_needs("torch:UntypedStorage._cdata")
def storage_id(tensor: Tensor) -> int:
    """The same for all views of one storage, fake or not."""
    return int(tensor.untyped_storage()._cdata)


@_needs(
    "torch.nn.modules.module:_global_forward_hooks",
    "torch.nn.modules.module:_global_forward_pre_hooks",
)
def has_global_forward_hooks() -> bool:
    """Whether a hook watches every module."""
    every_module = torch.nn.modules.module
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def graph_break() -> None:
    """Only for code that Dynamo is tracing."""
    torch._dynamo.graph_break()


def traced_frame() -> Any:
    """The frame that Dynamo is tracing on this thread, or None."""
    if "torch._dynamo" not in sys.modules:
        return None
    current = _find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    try:
        return current()
    except AttributeError:  # It has traced nothing on this thread.
        return None


def constant_when_compiled(function: _F) -> _F:
    """As `torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import the whole compiler."""
    frames = _find("torch._C:_dynamo.eval_frame")
    has = vars(frames).keys()
    if has >= {"set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy"}:
        skip = frames._FrameAction.SKIP

        def untraced(*inputs: Any) -> Any:
            return function(*inputs)

        frames.set_code_exec_strategy(untraced.__code__, frames._FrameExecStrategy(skip, skip))
        return untraced
    if not has >= {"set_eval_frame", "skip_code"}:
        return torch.compiler.disable(function)  # type: ignore[no-any-return]

    def unhooked(*inputs: Any) -> Any:
        hook = frames.set_eval_frame(None)
        try:
            return function(*inputs)
        finally:
            frames.set_eval_frame(hook)

    frames.skip_code(unhooked.__code__)
    return unhooked
