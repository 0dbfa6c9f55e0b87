"""vLLM's CPU platform, without its compiled module, Triton or a C++ compiler."""

import os
from importlib import import_module
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform


class GatheropsPlatform(CpuPlatform):
    """Takes the place of a device that vLLM did not find."""

    @classmethod
    def import_kernels(cls) -> None:
        for name in ("batches", "sampling", "experts"):
            import_module(f"gatherops_vllm.host.{name}")

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from gatherops_vllm.attention import Backend
        from gatherops_vllm.latent_attention import LatentBackend

        backend = LatentBackend if attn_selector_config.use_mla else Backend
        wanted = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=None, **wanted):
            # vLLM's reason does not say which dtype was asked for.
            named = "; ".join(reasons).replace(
                "kv_cache_dtype", f"--kv-cache-dtype {wanted['kv_cache_dtype']}"
            )
            raise NotImplementedError(f"gatherops-vllm cannot serve this model: {named}")
        return f"{backend.__module__}.{backend.__name__}"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # Not the parent's, which refuses an x86 processor unless triton-cpu is installed.
        from vllm.config import CompilationMode, CUDAGraphMode

        if unsupported := _unsupported(vllm_config):
            raise NotImplementedError(f"gatherops-vllm does not serve {', '.join(unsupported)}")
        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "gatherops_vllm.host.worker.Worker"
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            vllm_config.cache_config.kv_cache_memory_bytes = int(gibibytes) << 30
        vllm_config.scheduler_config.async_scheduling = False
        # Inductor would need a C++ compiler.
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.custom_ops = ["all" if x == "none" else x for x in compilation.custom_ops]
        compilation.ir_enable_torch_wrap = False
        vllm_config.kernel_config.enable_jit_warmup = False
        if parallel.world_size > 1 and "VLLM_CPU_OMP_THREADS_BIND" not in os.environ:
            # vLLM would ask for a NUMA node for each worker.
            os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
            threads = max(torch.get_num_threads() // parallel.world_size, 1)
            os.environ.setdefault("OMP_NUM_THREADS", str(threads))
        # OpenMP may hang in a forked child.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"


def _unsupported(config: Any) -> list[str]:
    """What needs more of vLLM's compiled operators. vLLM itself refuses speculative decoding."""
    model, parallel = config.model_config, config.parallel_config
    features = {
        "LoRA": config.lora_config is not None,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
    }
    if model is not None:
        features[f"quantised weights ({model.quantization})"] = model.quantization is not None
        features["state-space or linear-attention layers"] = (
            model.is_hybrid or model.has_inner_state
        )
    return [name for name, wanted in features.items() if wanted]
