import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gatherops
from attention_oracle import rope_formula
from helpers import LAYOUTS, assert_accurate, assert_same_bits, laid_out

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
both_pairings = pytest.mark.parametrize("interleaved", [False, True])


@given(
    pairs=st.integers(1, 70),
    spare=st.sampled_from([0, 0, 1, 32]),
    tokens=st.integers(3, 40),
    dtype=st.sampled_from(DTYPES),
    narrow_table=st.booleans(),
    shared_positions=st.booleans(),
    interleaved=st.booleans(),
    layout=st.sampled_from(LAYOUTS),
)
def test_all_three_calls_match_the_oracle(
    backend, pairs, spare, tokens, dtype, narrow_table, shared_positions, interleaved, layout
):
    torch.manual_seed(pairs)
    q, k = (
        laid_out(torch.randn(2, tokens, heads, 2 * pairs + spare).to(dtype), layout)
        for heads in (3, 1)
    )
    positions = torch.randint(99, (tokens,) if shared_positions else (2, tokens))
    table = gatherops.rope_table(99, 2 * pairs).to(dtype if narrow_table else torch.float32)
    cos, sin = table[positions].chunk(2, dim=-1)

    results = gatherops.rope(q, k, positions, table, interleaved=interleaved)
    for result, x in zip(results, (q, k), strict=True):
        exact, plain = (
            rope_formula(x.to(t), cos, sin, interleaved) for t in (torch.float64, torch.float32)
        )
        assert result.dtype == dtype
        assert_accurate(result, exact, plain)
    assert_same_bits(gatherops.apply_rope(q, k, cos, sin, interleaved=interleaved), results)
    gatherops.rope_(q, k, positions.int(), table, interleaved=interleaved)
    assert_same_bits([q, k], results)


@both_pairings
@pytest.mark.parametrize("dtype", DTYPES)
def test_slices_of_a_fused_tensor_leave_everything_else_bit_for_bit(backend, dtype, interleaved):
    fused = torch.randn(300, 8, 40).to(dtype)
    # Any arithmetic would change a signalling NaN.
    bits = fused.view(torch.int32 if dtype == torch.float32 else torch.int16)
    bits[..., 39] = {torch.float32: 0x7F800001, torch.float16: 0x7C01, torch.bfloat16: 0x7F81}[
        dtype
    ]
    before = fused.clone()
    arguments = torch.arange(300), gatherops.rope_table(300, 26)
    expected = gatherops.rope(fused[:, :4], fused[:, 4:6], *arguments, interleaved=interleaved)
    gatherops.rope_(fused[:, :4], fused[:, 4:6], *arguments, interleaved=interleaved)
    assert_same_bits([fused[:, :6]], [torch.cat(expected, dim=1)])
    assert_same_bits([fused[:, 6:], fused[..., 26:]], [before[:, 6:], before[..., 26:]])


@both_pairings
def test_a_nan_angle_of_any_bits_reaches_a_bfloat16_result(backend, interleaved):
    nans = (
        torch.tensor([-1, 0x7FFFFFFF, 0x7F800001]).int().view(torch.float32)[:, None].repeat(1, 32)
    )
    q = torch.ones(3, 1, 64, dtype=torch.bfloat16)
    for angles in ((nans, torch.ones(3, 32)), (torch.ones(3, 32), nans)):
        assert gatherops.apply_rope(q, None, *angles, interleaved=interleaved)[0].isnan().all()


def test_a_quarter_turn_by_hand():
    q, cos, sin = torch.tensor([[1.0, 2, 3, 4, 5]]), torch.zeros(2), torch.ones(2)
    assert gatherops.apply_rope(q, None, cos, sin)[0].tolist() == [[-3, -4, 1, 2, 5]]
    out, k = gatherops.apply_rope(q, None, cos, sin, interleaved=True)
    assert (out.tolist(), k) == ([[-2, 1, -4, 3, 5]], None)


def test_the_table_is_exact_at_far_positions():
    angles = [131_071 * 500_000.0 ** (-i / 4) for i in range(4)]
    expected = [1.5 * function(angle) for function in (math.cos, math.sin) for angle in angles]
    table = gatherops.rope_table(131_072, 8, base=500_000, scale=1.5)
    assert_close(table[-1], torch.tensor(expected), rtol=0, atol=1.2e-7)


def test_the_table_takes_given_frequencies_and_a_device():
    table = gatherops.rope_table(4, 2, inv_freq=torch.tensor([0.5], requires_grad=True))
    assert_close(table[3], torch.tensor([math.cos(1.5), math.sin(1.5)]))
    assert gatherops.rope_table(4, 2, device="meta").is_meta


@both_pairings
@pytest.mark.parametrize("with_k", [False, True])
def test_gradcheck_of_data_and_angles_twice_over(interleaved, with_k):
    shapes = [(2, 3, 2, 7), (2, 3, 1, 7), (5, 4), (3, 2), (3, 2)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def both(q, k, table, cos, sin):
        rotated = gatherops.rope(
            q, k if with_k else None, torch.tensor([4, 0, 4]), table, interleaved=interleaved
        )
        return gatherops.apply_rope(*rotated, cos, sin, interleaved=interleaved)[: 1 + with_k]

    assert torch.autograd.gradcheck(both, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(both, leaves, fast_mode=True)


@both_pairings
def test_the_backward_pass_undoes_the_rotation(backend, interleaved):
    q = torch.randn(9, 2, 40, requires_grad=True)
    out, _ = gatherops.rope(
        q, None, torch.arange(9), gatherops.rope_table(9, 36), interleaved=interleaved
    )
    out.backward(out.detach())
    assert_close(q.grad, q.detach())


def test_opcheck():
    q, k, table = torch.randn(3, 2, 8), torch.randn(3, 1, 8), gatherops.rope_table(5, 6)
    ops, positions = torch.ops.gatherops, torch.tensor([4, 0, 2])
    torch.library.opcheck(ops.rope_.default, (q, k, positions, table, False))
    torch.library.opcheck(
        ops.rope.default, (q.requires_grad_(), k, positions, table, True, False, False)
    )
    torch.library.opcheck(
        ops.apply_rope.default, (q, None, table[:3], table[2:], False, False, True)
    )


def test_in_place_refuses_gradients_and_tells_autograd():
    q, arguments = torch.randn(3, 2, 8), (torch.arange(3), gatherops.rope_table(3, 8))
    with pytest.raises(RuntimeError, match="rope_: writing in place has no gradient"):
        gatherops.rope_(q, q.clone().requires_grad_(), *arguments)
    product = q * torch.ones(1, requires_grad=True)
    gatherops.rope_(q, None, *arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    with torch.inference_mode():
        assert gatherops.rope_(q.clone(), None, *arguments)[1] is None


@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 0, 8)])
def test_empty_tensors(shape):
    positions = torch.zeros(shape[0], dtype=torch.long)
    assert (
        gatherops.rope(torch.ones(shape), None, positions, gatherops.rope_table(1, 8))[0].shape
        == shape
    )


@pytest.mark.parametrize(
    ("error", "change", "message"),
    [
        (ValueError, {"positions": torch.tensor([1, 2, 5])}, "table's 5 rows, got 5 for token 2"),
        (ValueError, {"positions": torch.tensor([1, -1, 2])}, "got -1 for token 1"),
        (ValueError, {"positions": torch.tensor([1, 2])}, "positions must broadcast"),
        (ValueError, {"table": torch.ones(5, 10)}, "at most the head size, 8, got 10"),
        (ValueError, {"table": torch.ones(5, 7)}, "even rotary dimension"),
        (ValueError, {"k": torch.ones(2, 1, 8)}, "k must have shape"),
        (ValueError, {"k": torch.ones(1, 1, 8).expand(3, 1, 8)}, "k must not overlap itself"),
        (ValueError, {"k": "q"}, "k must not overlap q"),
        (TypeError, {"positions": torch.ones(3)}, "positions must be int32 or int64"),
        (TypeError, {"table": torch.ones(5, 8).half()}, "table must have the dtype of q"),
        (TypeError, {"k": torch.ones(3, 1, 8).half()}, "k must have the dtype of q"),
    ],
)
def test_bad_input_raises_before_any_write(error, change, message):
    q = torch.ones(3, 2, 8)
    arguments = {
        "k": None,
        "positions": torch.tensor([1, 2, 3]),
        "table": gatherops.rope_table(5, 8),
    } | change
    if isinstance(arguments["k"], str):
        arguments["k"] = q[:, 1:]
    with pytest.raises(error, match=f"^rope: .*{message}"):
        gatherops.rope_(q, **arguments)
    assert (q == 1).all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((4, 7), {}, "rotary_dim must be even, got 7"),
        ((-1, 8), {}, "must not be negative"),
        ((4, 8), {"base": 0}, "base must be positive"),
        ((4, 8), {"inv_freq": [1.0]}, "inv_freq must have shape"),
    ],
)
def test_a_bad_table_is_refused(arguments, options, message):
    with pytest.raises(ValueError, match=f"^rope_table: .*{message}"):
        gatherops.rope_table(*arguments, **options)
