import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import gpu_mirror
import older_torch
from gatherops import _C

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("helpers", "attention_oracle", "deform_attn_oracle", "sparse_oracle")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    from helpers import NEW_TORCH  # Only now are its assertions rewritten.

    for item in [] if NEW_TORCH else items:
        for reason, parts in older_torch.SKIPPED.items():
            if any(part in item.name for part in parts):
                item.add_marker(pytest.mark.skip(reason=f"before torch 2.10, {reason}"))


def pytest_collection_finish():
    # Otherwise each full collection walks through all of torch and transformers.
    gc.freeze()


@pytest.fixture(params=_C.available_backends() + ["cuda"] * gpu_mirror.AVAILABLE)
def backend(request, monkeypatch):
    """Runs a test once on each back end that this machine has."""
    if request.param == "cuda":
        gpu_mirror.install(monkeypatch)
    else:
        _C.force_backend(request.param)
    yield request.param
    _C.force_backend(None)


@pytest.fixture
def _without_atomics(monkeypatch):
    """For a test that compares bits. On a GPU, they repeat only on request."""
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: gpu_mirror.active)


@pytest.fixture(autouse=True)
def _fresh_torch_state():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)  # Loading code from torch 2.5's Inductor turns it on.


@pytest.fixture
def _short_prompts_run_on_ours(monkeypatch):
    """Tiny models would otherwise stay on SDPA, and test nothing."""
    monkeypatch.setattr("gatherops._patching.attention_speed._LEAST_KEYS", 0)
