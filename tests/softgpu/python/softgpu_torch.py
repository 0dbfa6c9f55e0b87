"""Computes torch's own CUDA operators on the host, as its wheels carry no PTX.

Its allocator, streams, events, graphs, transfers and autograd engine stay real. An operator first
lets its own stream catch up, and then runs its CPU kernel on the bytes of device memory.
"""

import collections
import contextlib
import functools
import warnings
from numbers import Number

import torch
from softgpu import HostFunction, library
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
calls = collections.Counter()

# These only allocate or transfer.
_NATIVE = {
    *("empty", "empty_strided", "_efficientzerotensor", "record_stream", "is_set_to", "set_"),
    *("resize_", "_local_scalar_dense", "_fused_sdp_choice", "is_pinned", "_pin_memory"),
}
# These have no CUDA kernel of their own, but would reach one without the dispatcher.
_COMPOSITE = ["convolution", "convolution_backward", "copy_"]
_TAKE_HOST_INDICES = {"index", "_index_put_impl_", "_unsafe_index"}
_ONLY_FOR_FLOATS = {"mm", "addmm", "bmm", "baddbmm", "addmv", "dot"}
_kept = []


def _on_host(tensor, storages):
    storage = tensor.untyped_storage()
    if storage.nbytes() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    address = storage.data_ptr()
    if address not in storages:
        storages[address] = torch._C._construct_storage_from_data_pointer(
            library.softgpu_backing(address), torch.device("cpu"), storage.nbytes()
        )
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(storages[address], tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


@contextlib.contextmanager
def _unobserved():
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        yield


def _check_as_cuda_does(name, tensors, device):
    for tensor in tensors:
        may_stay = tensor.is_cpu and (tensor.dim() == 0 or name in _TAKE_HOST_INDICES)
        if tensor.device != device and not may_stay:
            raise RuntimeError(
                "Expected all tensors to be on the same device, "
                f"but {name} found {device} and {tensor.device}"
            )
    if name in _ONLY_FOR_FLOATS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')


def _makes_host_wait(op, name, tensors, kwargs):
    if name in _TAKE_HOST_INDICES:
        indices = tensors[1:-1] if "put" in name else tensors[1:]
        return any(index.is_cpu or index.dtype == torch.bool for index in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _compute(op, args, kwargs):
    if op in (aten._softmax.default, aten._log_softmax.default) and args[2]:
        return op(args[0].float(), args[1], False)
    if op in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        return op(*args[:3], args[0].dtype).to(args[3])
    if op is aten.copy_.default and isinstance(args[1], Number):
        return args[0].fill_(args[1])
    # A number that stood for a tensor comes here as a number again, which another overload takes.
    pairs = zip(op._schema.arguments, args, strict=False)
    if any(str(formal.type) == "Tensor" and isinstance(x, Number) for formal, x in pairs):
        return op.overloadpacket(*args, **kwargs)
    return op(*args, **kwargs)


@contextlib.contextmanager
def _drawing_from(generator):
    """Seed the CPU's generator from the device's, and advance that."""
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**63)
        yield


class _Crossing:
    """Takes one call's arguments to the host, and its results to the device."""

    def __init__(self, device, captures):
        self._device, self._captures = device, captures
        self._storages, self._originals, self._destinations = {}, {}, []

    def to_host(self, leaf):
        if isinstance(leaf, torch.Generator):
            if leaf.device.type != "cuda":
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            return None
        if not isinstance(leaf, torch.Tensor):
            return torch.device("cpu") if isinstance(leaf, torch.device) else leaf
        if leaf.numel() == 0:  # It may be an `out` that is to be resized.
            view = leaf.new_empty(leaf.shape, device="cpu")
        elif leaf.is_cpu:
            view = leaf.clone() if self._captures else leaf
        else:
            view = _on_host(leaf, self._storages)
        self._originals[id(view)] = leaf
        return view

    def blank(self, leaf):
        """Zeros in place of device memory, which a capture may neither read nor write."""
        if not isinstance(leaf, torch.Tensor) or self._originals[id(leaf)].is_cpu:
            return leaf
        zeros = torch.zeros_like(leaf)
        self._originals[id(zeros)] = self._originals[id(leaf)]
        return zeros

    def place(self, result):
        """The device's tensor for a result, which `deliver` fills."""
        if not isinstance(result, torch.Tensor):
            return result
        placed = self._originals.get(id(result))
        if placed is None:
            placed = torch.empty_like(result, device=self._device)
        elif placed.numel() == 0 or placed.shape != result.shape:
            placed.resize_(result.shape)
        else:  # It was computed in place.
            self._destinations.append(None)
            return placed
        self._destinations.append(_on_host(placed, {}))
        return placed

    def deliver(self, results):
        for destination, result in zip(self._destinations, _tensors_in(results), strict=True):
            if destination is not None:
                destination.copy_(result)

    def let_go(self):
        """A graph keeps addresses, and not the tensors that have them."""
        self._originals.clear()


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _capture(op, crossing, given, stream):
    placed = tree_map(crossing.place, _compute(op, *tree_map(crossing.blank, given)))
    crossing.let_go()

    def replay(_):
        with _unobserved():
            crossing.deliver(_compute(op, *given))

    _kept.append(HostFunction(replay))
    library.cudaLaunchHostFunc(stream, _kept[-1], None)
    return placed


def _run(op, name, tensors, args, kwargs):
    device = torch.device("cuda", torch.cuda.current_device())
    _check_as_cuda_does(name, tensors, device)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    waits = _makes_host_wait(op, name, tensors, kwargs)
    captures = torch._C._cuda_isCurrentStreamCapturing()
    if (waits or not captures) and library.softgpu_catch_up(stream, waits) != 0:
        raise RuntimeError(f"CUDA error before {name}: softgpu has printed it")
    crossing = _Crossing(device, captures)
    given = tree_map(crossing.to_host, (args, kwargs))
    if captures:
        return _capture(op, crossing, given, stream)
    generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _drawing_from(generator) if is_random else contextlib.nullcontext():
        results = _compute(op, *given)
    placed = tree_map(crossing.place, results)
    crossing.deliver(results)
    return placed


def _is_transfer(to, source):
    if isinstance(source, Number):
        return False
    if to.device != source.device:
        return True
    is_plain = not any(x.is_conj() or x.is_neg() or not x.is_contiguous() for x in (to, source))
    return is_plain and to.dtype == source.dtype and to.shape == source.shape


def _kernel(op, name, *args, **kwargs):
    with _unobserved():
        if name == "copy_" and _is_transfer(*args[:2]):
            # The same function serves every device.
            return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        calls[name] += 1
        tensors = _tensors_in((args, kwargs))
        device = next((x.device for x in tensors if x.is_cuda), kwargs.get("device"))
        with torch.cuda.device(device):
            return _run(op, name, tensors, args, kwargs)


def _needs_replacing(qualified, name):
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    if not has("CUDA") or name in _NATIVE:
        return qualified[6:] in _COMPOSITE
    return has("CPU") or has("CompositeExplicitAutograd") or has("CompositeImplicitAutograd")


def install():
    """Replace the operators, and turn off the libraries that have no stand-in."""
    _kept.append(operators := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being replaced.
        for qualified in torch._C._dispatch_get_all_op_names():
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            if not qualified.startswith("aten::") or not _needs_replacing(qualified, name):
                continue
            op = getattr(getattr(aten, name), overload or "default")
            if not op.is_view:
                operators.impl(op, functools.partial(_kernel, op, name), "CUDA")
    torch._C._set_cudnn_enabled(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = lambda cycles: None
