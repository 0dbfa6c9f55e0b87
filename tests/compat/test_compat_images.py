"""mmcv's operators on images, and its focal loss."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from gatherops.compat import _mx_driving as mx_driving
from gatherops.compat._mmcv import extension as mmcv

WINDOW = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_loss_is_finite_in_both_tails(gamma):
    logits, target = torch.randn(4, 3) * 3, torch.tensor([0, 2, 3, -1])
    exact = logits.double().requires_grad_()
    p, is_class = exact.sigmoid(), target[:, None] == torch.arange(3)
    loss = -torch.where(is_class, 0.3 * (1 - p) ** gamma * p.log(), 0.7 * p**gamma * (1 - p).log())
    found = [torch.zeros(4, 3), torch.zeros(4, 3)]
    functions = mmcv.sigmoid_focal_loss_forward, mmcv.sigmoid_focal_loss_backward
    for function, out in zip(functions, found, strict=True):
        function(logits * 1e3, target, torch.empty(0), out, gamma=gamma, alpha=0.3)
        assert out.isfinite().all()
        function(logits, target, torch.empty(0), out, gamma=gamma, alpha=0.3)
    assert_close(
        found,
        [loss.detach(), *torch.autograd.grad(loss.sum(), exact)],
        check_dtype=False,
        atol=1e-5,
        rtol=1e-5,
    )

    weight = torch.tensor([2.0, 3, 5])
    weighted = mx_driving.sigmoid_focal_loss(logits[:2], target[:2], gamma, 0.3, weight)
    assert_close(weighted, (2 * found[0][0] + 5 * found[0][1]).sum() / 2)
    with pytest.raises(ValueError, match="with a weight, every target"):
        mx_driving.sigmoid_focal_loss(logits, target, weight=weight)


def test_nms_counts_its_offset_into_each_size():
    boxes, scores = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1]]), torch.tensor([0.1, 0.2])
    assert mmcv.nms(boxes, scores, iou_threshold=0.3, offset=0).tolist() == [1, 0]
    assert mmcv.nms(boxes.half(), scores, iou_threshold=0.3, offset=1).tolist() == [1]


def test_roi_align_of_a_whole_image_is_an_average_pool():
    image, rois = torch.randn(1, 2, 4, 6, requires_grad=True), torch.tensor([[0.0, 0, 0, 12, 8]])
    settings = {"aligned_height": 2, "aligned_width": 3, "spatial_scale": 0.5, "sampling_ratio": 0}
    settings |= {"pool_mode": 1, "aligned": True}
    expected = functional.avg_pool2d(image, 2)
    output, gradient, grad = (
        torch.zeros(1, 2, 2, 3),
        torch.zeros(1, 2, 4, 6),
        torch.randn(1, 2, 2, 3),
    )
    mmcv.roi_align_forward(image, rois, output, None, None, **settings)
    mmcv.roi_align_backward(grad, rois, None, None, gradient, **settings)
    assert_close(
        [output, gradient], [expected.detach(), *torch.autograd.grad(expected, image, grad)]
    )
    with pytest.raises(NotImplementedError, match="needs a compiled mmcv"):
        mmcv.roi_align_forward(image, rois, output, None, None, **settings | {"pool_mode": 0})


def test_deformable_convolutions_without_offsets_are_convolutions():
    x, weight, bias = leaves = [
        torch.randn(s, requires_grad=True) for s in ((2, 4, 5, 6), (6, 2, 3, 2), (6,))
    ]
    expected = functional.conv2d(*leaves, groups=2, **WINDOW)
    grad, size = torch.randn_like(expected), expected.shape[2:]
    offset, mask = torch.zeros(2, 12, *size), torch.ones(2, 6, *size)
    exact = [expected.detach(), *torch.autograd.grad(expected, leaves, grad)]

    settings = {
        "stride_h": 2,
        "stride_w": 1,
        "pad_h": 1,
        "pad_w": 2,
        "dilation_h": 1,
        "dilation_w": 2,
    }
    found = [torch.zeros_like(each) for each in (*exact, offset, mask)]
    inputs = x, weight, bias, None, offset, mask
    mmcv.modulated_deform_conv_forward(*inputs, found[0], None, with_bias=True, **settings)
    mmcv.modulated_deform_conv_backward(*inputs, None, *found[1:], grad, with_bias=True, **settings)
    assert_close(found[:4], exact, atol=1e-4, rtol=1e-4)
    # The first row of outputs samples row -1 through the first row of taps.
    assert not found[4][:, :4, 0].any()
    assert found[4][:, :4, 1].any()

    settings = {"dH": 2, "dW": 1, "padH": 1, "padW": 2, "dilationH": 1, "dilationW": 2}
    plain = [torch.zeros_like(each) for each in (*exact[:3], offset)]
    mmcv.deform_conv_forward(x, weight, offset, plain[0], None, None, **settings)
    mmcv.deform_conv_backward_input(x, offset, grad, plain[1], plain[3], weight, None, **settings)
    mmcv.deform_conv_backward_parameters(x, offset, grad, plain[2], None, None, scale=1, **settings)
    unbiased = exact[0] - bias.detach()[:, None, None]
    assert_close(plain, [unbiased, *exact[1:3], found[4]], atol=1e-4, rtol=1e-4)
    assert_close(mx_driving.deform_conv2d(x, offset, weight, **WINDOW, groups=2), plain[0])
