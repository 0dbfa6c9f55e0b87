"""Every differentiable call under torch.func, forward mode, checkpointing and the FLOP counter."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gatherops
from gatherops import sparse
from gatherops._torch import versions
from helpers import NEW_TORCH, Wrapped
from samples import all_samples

SAMPLES = all_samples()
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    POSITIONS, TABLE = torch.tensor([2, 0, 2]), gatherops.rope_table(4, 8)
    POINTS = torch.rand(30, 3)
CALLS = [name for name, sample in SAMPLES.items() if sample.differentiable]
PAIRS, DEFORM = SAMPLES["conv"].arguments["kmap"].num_pairs, SAMPLES["deform_attn"].arguments
every_call = pytest.mark.parametrize("name", CALLS)


def case(name, *batch):
    function, inputs = SAMPLES[name].as_function()
    if batch:
        inputs = tuple(x + 0.1 * torch.rand(*batch, *x.shape) for x in inputs)
    return function, inputs


def loss_of(function):
    return lambda *inputs: function(*inputs).sin().sum()


def by_autograd(loss, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss(*inputs), inputs)


def gradient_of(loss, inputs):
    return grad(loss, tuple(range(len(inputs))))


@every_call
def test_func_grad_and_checkpointing_match_autograd(name):
    function, inputs = case(name)
    loss = loss_of(function)
    expected = by_autograd(loss, inputs)
    assert all(gradient.any() for gradient in expected)
    assert_close(gradient_of(loss, inputs)(*inputs), expected)
    assert_close(
        by_autograd(lambda *x: checkpoint(loss, *x, use_reentrant=False), inputs), expected
    )
    assert_close(jacrev(lambda *x: loss(*x)[None])(*inputs)[0], expected[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("add", "voxelize")])
def test_vmap_gives_each_samples_gradient_inside_and_outside_grad(name):
    function, batches = case(name, 3)
    loss = loss_of(function)
    each = [by_autograd(loss, sample) for sample in zip(*batches, strict=True)]
    expected = tuple(map(torch.stack, zip(*each, strict=True)))
    assert_close(vmap(gradient_of(loss, batches))(*batches), expected)
    assert_close(gradient_of(lambda *x: vmap(loss)(*x).sum(), batches)(*batches), expected)
    assert_close(by_autograd(lambda *x: vmap(loss)(*x).sum(), batches), expected)


@pytest.mark.parametrize("name", ["deform_attn", "conv", "rope"])
def test_func_grad_compiles_and_reaches_into_exported_programs(name):
    function, inputs = case(name)
    expected = by_autograd(loss_of(function), inputs)
    torch.compiler.reset()
    gradient = gradient_of(loss_of(function), inputs)
    assert_close(torch.compile(gradient, backend="aot_eager", fullgraph=True)(*inputs), expected)
    exported = torch.export.export(Wrapped(function), inputs).module()
    assert_close(gradient_of(loss_of(exported), inputs)(*inputs), expected)


@every_call
def test_compiled_autograd_matches_autograd(name):
    module = torch._dynamo.compiled_autograd
    enable_compiled_autograd = getattr(module, "_enable", None) or module.enable
    function, inputs = case(name)
    expected = by_autograd(loss_of(function), inputs)
    torch.compiler.reset()
    with enable_compiled_autograd(torch.compile(backend="eager")):
        assert_close(by_autograd(loss_of(function), inputs), expected)


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dynamo_stays_out_of_an_op_that_runs_eagerly_in_compiled_code(mode):
    function, inputs = case("nn.Conv3d")
    torch.compiler.reset()
    with mode():
        assert_close(torch.compile(function, backend="eager")(*inputs), function(*inputs))


def test_compiling_is_not_taken_for_exporting():
    model, zero = Wrapped(lambda x: x + int(versions.is_exporting())), torch.zeros(1)
    assert torch.compile(model, backend="eager", fullgraph=True)(zero) == 0
    for strict in {False, NEW_TORCH}:
        assert torch.export.export(model, (zero,), strict=strict).module()(zero) == 1


def test_a_second_func_grad_is_right_or_raises():
    function, (q, *angles) = case("apply_rope")
    loss = loss_of(lambda x: function(x, *angles))
    x = q.clone().requires_grad_()
    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    assert_close(grad(lambda y: grad(loss)(y).sum())(q), torch.autograd.grad(first.sum(), x)[0])
    function, (features,) = case("avg_pool")
    with pytest.raises(RuntimeError, match="double backward"):
        grad(lambda y: grad(loss_of(function))(y).sum())(features)


def test_vmap_writes_in_place_and_refuses_what_it_cannot_map():
    q = torch.randn(3, 2, 2, 8)
    expected = gatherops.rope(q, None, POSITIONS[:, None], TABLE)[0]
    vmap(lambda x: gatherops.rope_(x, None, POSITIONS, TABLE)[0], in_dims=1)(q)
    assert torch.equal(q, expected)
    with pytest.raises(RuntimeError, match="every tensor that is written"):
        vmap(lambda p: gatherops.rope_(q[:, 0], None, p, TABLE)[0])(POSITIONS.expand(2, 3))
    with pytest.raises(RuntimeError, match="size depends on data"):
        vmap(case("voxelize")[0])(torch.rand(2, 30, 4))


def jvp_of_grad(function, x):
    return jvp(lambda y: grad(lambda s: s * function(y).sum())(torch.ones(())), (x,), (x,))


def jvp_of_vmap(function, x):
    return jvp(lambda y: vmap(lambda s: s * function(y))(torch.ones(2)), (x,), (x,))


def jvp_of_export(function, x):
    return jvp(torch.export.export(Wrapped(function), (x,)).module(), (x,), (x,))


def dual_input_of_a_trace(function, x):
    traced = torch.fx.experimental.proxy_tensor.make_fx(function)(x)
    with forward_ad.dual_level():
        return traced(forward_ad.make_dual(x, x))


def dual_grad_output(function, x):
    output = function(x.requires_grad_())
    with forward_ad.dual_level():
        ones = torch.ones_like(output)
        return torch.autograd.grad(output, x, forward_ad.make_dual(ones, ones))


@pytest.mark.parametrize("name", ["deform_attn", "conv", "max_pool", "rope", "apply_rope"])
@pytest.mark.parametrize(
    "route", [jvp_of_grad, jvp_of_vmap, jvp_of_export, dual_input_of_a_trace, dual_grad_output]
)
def test_a_tangent_raises_on_every_route(name, route):
    function, (x, *others) = case(name)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        route(lambda y: function(y, *others), x)


@pytest.mark.parametrize("route", [jvp_of_grad, jvp_of_export])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: gatherops.rope_(x.clone(), None, POSITIONS, TABLE)[0],
        lambda x: gatherops.rope_table(3, 16, inv_freq=x[0, 0, 0]),
    ],
)
def test_a_tangent_raises_in_the_other_calls_too(function, route):
    with pytest.raises(NotImplementedError, match="forward-mode"):
        route(function, torch.rand(1, 3, 2, 8))


def test_an_exported_write_refuses_a_tensor_that_needs_a_gradient():
    rotate = Wrapped(lambda x: gatherops.rope_(x * 2, None, POSITIONS, TABLE)[0])
    q = torch.randn(3, 2, 8)
    with pytest.raises(RuntimeError, match="writing in place has no gradient"):
        torch.export.export(rotate, (q,)).module()(q.requires_grad_())


def test_learnable_frequencies_get_the_formulas_gradient():
    inv_freq, weights = torch.rand(3), torch.randn(7, 6)
    ours = by_autograd(
        lambda f: (gatherops.rope_table(7, 6, inv_freq=f, scale=0.5) * weights).sum(), [inv_freq]
    )
    table_of = SAMPLES["rope_table"].oracle
    assert_close(
        ours, by_autograd(lambda f: (table_of(7, 6, 0, 0.5, f) * weights).sum(), [inv_freq])
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda p: gatherops.rope_table(3, 2, base=p),
        lambda p: gatherops.rope_table(3, 2, scale=p),
        lambda p: gatherops.rope_table(3, 2, inv_freq=[p]),
        lambda p: sparse.voxelize(POINTS, p, (0, 0, 0, 1, 1, 1)),
    ],
)
def test_a_learnable_setting_is_refused_and_not_detached(call):
    parameter = torch.nn.Parameter(torch.tensor(0.5))
    with pytest.raises(ValueError, match="must not require a gradient"):
        call(parameter)
    with torch.no_grad():
        call(parameter)


def test_a_table_made_in_forward_exports_and_compiles_for_any_length():
    def turn(q):
        length = q.shape[0]
        return gatherops.rope(q, None, torch.arange(length), gatherops.rope_table(length, 4))[0]

    shapes = {"inputs": ({0: torch.export.Dim("tokens")},)}
    torch.compiler.reset()
    for traced in (
        torch.export.export(Wrapped(turn), (torch.randn(5, 2, 4),), dynamic_shapes=shapes).module(),
        torch.compile(turn, backend="aot_eager", fullgraph=True, dynamic=True),
    ):
        q = torch.randn(9, 2, 4)
        assert torch.equal(traced(q), turn(q))


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_attention_counts_as_many_flops_as_its_two_products():
    q, k, v = torch.randn(2, 5, 4, 8), torch.randn(2, 7, 2, 8), torch.randn(2, 7, 2, 3)
    per_score = 2 * 4 * (8 + 3)
    assert flops(lambda: gatherops.attention(q, k, v, causal=True)) == 2 * 5 * 7 * per_score
    tokens, ends = [x.flatten(0, 1) for x in (q, k, v)], torch.tensor([[0, 1, 10], [0, 12, 14]])
    out = torch.empty(10, 4, 3)
    assert flops(lambda: gatherops.varlen_attention(*tokens, *ends, out=out)) == 30 * per_score
    pages = torch.tensor([[0], [1]]), torch.tensor([3, 6])
    assert (
        flops(lambda: gatherops.paged_attention(q[:, 0], k, v, *pages, causal=True))
        == 9 * per_score
    )


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("conv", 2 * PAIRS * 2 * 4, 2),
        ("deform_attn", 2 * 4 * DEFORM["weights"].numel() * DEFORM["value"].shape[-1], 2),
        ("avg_pool", PAIRS * 2, 1),
        ("apply_rope", 3 * 5 * 4 * 8, 1),
    ],
)
def test_the_flops_of_both_passes_are_counted(name, forward, backward):
    function, inputs = case(name)
    assert flops(lambda: function(*inputs)) == forward
    assert flops(lambda: by_autograd(loss_of(function), inputs)) == forward * (1 + backward)


class PassThrough(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_autocast_gives_the_same_with_and_without_the_dispatcher(name, narrow, mode):
    sample = SAMPLES[name]

    def result():
        return sample.call(**sample.fresh_arguments())

    with mode(), torch.autocast("cpu", narrow):
        direct = result()
        with PassThrough():  # Any mode sends a call through the dispatcher.
            assert_close(direct, result(), rtol=0, atol=0)
