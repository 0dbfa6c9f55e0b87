"""Layers of any library that call SDPA."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gatherops
from gatherops._patching import sdpa_calls
from helpers import needs_torch

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
has_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")
trains_on_ours = needs_torch("2.8", "it hides its saved tensors' hooks, so training stays stock")


@pytest.fixture
def served(monkeypatch):
    """Whether each watched call of SDPA ran on our kernel."""
    outcomes, attend = [], sdpa_calls._attend

    def noted(*arguments, **keywords):
        output = attend(*arguments, **keywords)
        outcomes.append(output is not None)
        return output

    monkeypatch.setattr(sdpa_calls, "_attend", noted)
    return outcomes


class Bare(nn.Module):
    def forward(self, q, k, v, **options):
        return functional.scaled_dot_product_attention(q, k, v, **options)


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 192)

    def attend(self, x):
        qkv = self.qkv(x).view(x.shape[0], x.shape[1], 3, 4, 16).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        return y.transpose(1, 2).reshape(x.shape)

    def forward(self, x):
        return self.attend(x)


class Checkpointed(HandWritten):
    def forward(self, x):
        return checkpoint(self.attend, x, use_reentrant=False)


class MultiHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def vision_transformer():
    timm = pytest.importorskip("timm")
    return timm.models.VisionTransformer(
        img_size=32, patch_size=2, embed_dim=64, depth=2, num_heads=4
    )


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = pytest.importorskip("diffusers").UNet2DModel(
            block_out_channels=(32,),
            down_block_types=("AttnDownBlock2D",),
            up_block_types=("UpBlock2D",),
            layers_per_block=1,
        )

    def forward(self, x):
        return self.unet(x, 3).sample


TOKENS = (2, 512, 64)
MODELS = {
    HandWritten: TOKENS,
    MultiHead: TOKENS,
    encoder: TOKENS,
    vision_transformer: (2, 3, 32, 32),
    Denoiser: (2, 3, 16, 16),
}


def stock_and_patched(make):
    torch.manual_seed(0)
    stock = make().eval()
    patched = copy.deepcopy(stock)
    assert gatherops.patch(patched).replaced["attention"] > 0
    return stock, patched, torch.randn(MODELS.get(make, TOKENS))


@pytest.mark.parametrize("make", MODELS)
@torch.no_grad()
def test_only_the_patched_model_runs_on_our_kernel(make, served):
    stock, patched, x = stock_and_patched(make)
    expected = stock(x)
    assert not served
    assert_close(patched(x), expected, **CLOSE)
    assert served
    assert all(served)
    assert patched.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize("make", [*MODELS, Checkpointed])
@trains_on_ours
def test_gradients_stay_the_same(make, served):
    stock, patched, x = stock_and_patched(make)
    weights = torch.randn_like(stock(x))
    for model in (stock, patched):
        (model.train()(x) * weights).mean().backward()
    assert set(served) == {make is not Checkpointed}
    assert_close(*([x.grad for x in model.parameters()] for model in (patched, stock)), **CLOSE)


@given(
    batch=st.sampled_from([(), (2,)]),
    group=st.sampled_from([1, 2]),
    queries=st.sampled_from([1, 33, 150]),
    value_channels=st.sampled_from([32, 8]),
    mask=st.sampled_from([None, "causal", torch.bool, torch.float32]),
    tokens_first=st.booleans(),
    autocast=st.booleans(),
)
def test_results_and_strides_are_sdpas(
    batch, group, queries, value_channels, mask, tokens_first, autocast
):
    def draw(heads, tokens, channels):
        x = torch.randn(*batch, tokens, heads, channels).transpose(-2, -3)
        return x if tokens_first else x.contiguous()

    inputs = draw(2 * group, queries, 32), draw(2, 270, 32), draw(2, 270, value_channels)
    options = {"is_causal": mask == "causal", "enable_gqa": group > 1, "scale": 0.2}
    if isinstance(mask, torch.dtype):
        options["attn_mask"] = torch.randn(queries, 270).relu().to(mask)
        options["attn_mask"][0] = 0
    gatherops.patch(patched := Bare())
    with torch.autocast("cpu", enabled=autocast):
        actual, expected = patched(*inputs, **options), Bare()(*inputs, **options)
    assert_close(actual, expected, rtol=0, atol=0.04 if autocast else 1e-5)
    assert actual.is_contiguous() == expected.is_contiguous()
    assert actual.transpose(-2, -3).is_contiguous() == expected.transpose(-2, -3).is_contiguous()


@pytest.mark.parametrize(
    "change",
    [
        {"k": torch.ones(1, 2, 300, 16), "v": torch.ones(1, 2, 300, 16)},
        {"v": torch.ones(1, 4, 300, 16).half()},
        {"attn_mask": torch.ones(300, 300, dtype=torch.int64)},
        {"attn_mask": torch.ones(300, 30)},
    ],
)
def test_what_sdpa_refuses_is_still_refused(change, served):
    gatherops.patch(patched := Bare())
    with pytest.raises(RuntimeError):
        patched(**dict.fromkeys("qkv", torch.ones(1, 4, 300, 16)) | change)
    assert served == [False]


def test_dropout_keeps_torchs_random_numbers():
    gatherops.patch(patched := Bare())
    x, results = torch.randn(1, 4, 300, 16), []
    for layer in (Bare(), patched):
        torch.manual_seed(1)
        results.append(layer(x, x, x, dropout_p=0.5))
    assert torch.equal(*results)


@torch.no_grad()
def test_padding_and_weights_of_torchs_layers_stay_the_same():
    stock, patched, x = stock_and_patched(encoder)
    padding = torch.arange(512) >= torch.tensor([[512], [150]])
    assert_close(*(model(x, src_key_padding_mask=padding) for model in (patched, stock)), **CLOSE)
    assert_close(
        *(model.layers[0](x, src_key_padding_mask=padding) for model in (patched, stock)), **CLOSE
    )
    assert_close(
        *(model.layers[0].self_attn(x, x, x) for model in (patched, stock)), rtol=0, atol=0
    )


def pickled(model, _):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", [HandWritten, MultiHead])
@pytest.mark.parametrize(
    ("convert", "stays_ours"),
    [
        (pickled, True),
        pytest.param(lambda model, _: torch.jit.script(model), False, marks=has_torchscript),
        pytest.param(lambda model, x: torch.jit.trace(model, x), False, marks=has_torchscript),
        (lambda model, _: torch.fx.symbolic_trace(model), None),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_a_patched_model_can_be_converted(make, convert, stays_ours, served):
    stock, patched, x = stock_and_patched(make)
    converted = convert(patched, x)
    served.clear()
    assert_close(converted(x), stock(x), **CLOSE)
    assert stays_ours is None or any(served) == stays_ours


@pytest.mark.parametrize("make", [HandWritten, MultiHead, encoder])
@needs_torch("2.10", "it compiles no modes")
def test_compiled_and_exported_graphs_hold_our_op(make):
    torch.compiler.reset()  # Older torch cannot trace its own fused layer for dynamic sizes.
    stock, patched, x = stock_and_patched(make)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    with torch.no_grad():
        program = torch.export.export(patched, (x,))
        assert_close(program.module()(x), stock(x), **CLOSE)
        assert_close(torch.compile(patched, backend=backend, fullgraph=True)(x), stock(x), **CLOSE)
    assert "gatherops" in program.graph_module.code
    takes_fused_path = make is encoder and torch.__version__ < "2.16"
    assert ("_transformer_encoder_layer_fwd" if takes_fused_path else "gatherops") in graphs[0].code


def test_undo_gives_the_stock_class_back():
    model = MultiHead()
    gatherops.patch(model).undo()
    assert type(model.attention) is nn.MultiheadAttention
