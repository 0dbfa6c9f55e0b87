from unittest import mock

import pytest
import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.selector import AttentionSelectorConfig

import gatherops_vllm


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_device_that_vllm_was_built_for_keeps_its_platform(device):
    assert gatherops_vllm.choose_platform() is not None
    with mock.patch.dict(vllm.platforms.builtin_platform_plugins, {device: lambda: "its.Platform"}):
        assert gatherops_vllm.choose_platform() is None


def test_an_untested_vllm_is_refused_only_where_the_plugin_would_run(monkeypatch):
    assert vllm.platforms.current_platform.is_cpu()
    monkeypatch.setattr(gatherops_vllm.metadata, "version", lambda _: "0.37.0")
    with pytest.raises(RuntimeError, match=r"this is 0\.37\.0"):
        gatherops_vllm.register()
    with mock.patch.dict("os.environ", GATHEROPS_VLLM="0"):
        gatherops_vllm.register()
    with mock.patch.object(type(vllm.platforms.current_platform), "is_cpu", return_value=False):
        gatherops_vllm.register()


def test_vllms_own_cpu_platform_chooses_our_back_end():
    gatherops_vllm.register()
    wanted = AttentionSelectorConfig(
        head_size=64, dtype=torch.float32, kv_cache_dtype="auto", block_size=32
    )
    assert CpuPlatform.get_attn_backend_cls(None, wanted) == "gatherops_vllm.attention.Backend"
