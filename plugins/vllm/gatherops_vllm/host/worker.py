"""vLLM's CPU worker, with a cache that leaves the machine's memory to others."""

from typing import Any

from vllm.utils.cpu_resource_utils import get_allowed_cpu_list, get_memory_node_info
from vllm.v1.worker.cpu_worker import CPUWorker

from gatherops_vllm.host.linear import choose_products
from gatherops_vllm.transformers_rotary import switch_rotation

_USUAL_CACHE_BYTES = 4 << 30


class Worker(CPUWorker):
    """Runs the model, or one part of it under tensor parallelism."""

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        choose_products(self.get_model())
        switch_rotation(self.get_model())

    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is None and cache.gpu_memory_utilization is None:
            cache.kv_cache_memory_bytes = self._default_cache_bytes()
        return int(super().determine_available_memory())

    def _default_cache_bytes(self) -> int:
        """Room for at least one longest request, if that is within half of the free memory."""
        layers = self.get_kv_cache_layer_configs().values()
        block = sum(layer.spec.page_size_bytes for layer in layers)
        request = block + sum(x.max_memory_usage_bytes(self.vllm_config) for x in layers)
        node = get_memory_node_info(get_allowed_cpu_list()[0].numa_node)
        workers = self.parallel_config.world_size
        free = node.available_memory // workers
        usual = min(
            _USUAL_CACHE_BYTES // workers, free // 4, request * self.scheduler_config.max_num_seqs
        )
        return int(min(max(usual, request), free // 2))
