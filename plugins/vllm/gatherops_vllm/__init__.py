"""vLLM's entry points into gatherops.

vLLM calls both in each of its processes, and a plugin's platform wins over a GPU. They therefore
import little, and do nothing where vLLM has an accelerator.
"""

import contextlib
import os
from importlib import import_module, metadata

from packaging.specifiers import SpecifierSet

# The host operators have no written contract, and a change in their meaning could be silent.
TESTED_VLLM = SpecifierSet("==0.36.*")


def choose_platform() -> str | None:
    """Ours, if vLLM finds no device that it was built for."""
    from vllm.platforms import builtin_platform_plugins

    if _is_switched_off():
        return None
    for probe in builtin_platform_plugins.values():
        with contextlib.suppress(Exception):  # vLLM too takes an error for no device.
            if probe() is not None:
                return None
    return "gatherops_vllm.host.platform.GatheropsPlatform"


def register() -> None:
    """Put our attention and rotation in the place of vLLM's, on any CPU platform."""
    from vllm.platforms import current_platform

    if _is_switched_off() or not current_platform.is_cpu():
        return
    require_tested_vllm()
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CPU_ATTN, "gatherops_vllm.attention.Backend")
    register_backend(AttentionBackendEnum.CPU_MLA, "gatherops_vllm.latent_attention.LatentBackend")
    import_module("gatherops_vllm.rotary")


def require_tested_vllm() -> None:
    """Refuse any other version than those that the plugin was tested with."""
    if not TESTED_VLLM.contains(version := metadata.version("vllm"), prereleases=True):
        raise RuntimeError(
            f"gatherops-vllm was tested with vllm{TESTED_VLLM}, and this is {version}. Install "
            "such a version, or set GATHEROPS_VLLM=0 to run without the plugin."
        )


def _is_switched_off() -> bool:
    return os.environ.get("GATHEROPS_VLLM") == "0"
