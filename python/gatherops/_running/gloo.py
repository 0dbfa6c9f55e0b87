"""Where there is no GPU, ranks that name NCCL talk over gloo."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed
from torch.nn.parallel import DistributedDataParallel


def _rewrite_arguments(owner: Any, name: str, rewrite: Callable[[dict[str, Any]], None]) -> None:
    real = getattr(owner, name)
    signature = inspect.signature(real)

    @functools.wraps(real)
    def rewritten(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        rewrite(call.arguments)
        return real(*call.args, **call.kwargs)

    setattr(owner, name, rewritten)


def stand_in_for_nccl(on_request: Callable[[], Any]) -> None:
    """`on_request` hears of each call that asked for a GPU."""

    def over_gloo(arguments: dict[str, Any]) -> None:
        if "nccl" in str(arguments.get("backend")).lower():
            on_request()
            arguments["backend"] = "gloo"
            arguments.pop("pg_options", None)
        arguments.pop("device_id", None)

    def on_no_gpu(arguments: dict[str, Any]) -> None:
        if arguments.get("device_ids"):
            on_request()
            arguments["device_ids"] = arguments["output_device"] = None

    _rewrite_arguments(torch.distributed, "init_process_group", over_gloo)
    _rewrite_arguments(torch.distributed, "new_group", over_gloo)
    _rewrite_arguments(DistributedDataParallel, "__init__", on_no_gpu)
