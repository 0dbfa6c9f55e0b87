"""What vLLM's CUDA wheel lacks on a CPU. All of this follows private interfaces of vLLM."""

from gatherops_vllm import require_tested_vllm

require_tested_vllm()
