"""Run a full-size detector on a photograph, stock and patched, and compare time and answer."""

import argparse
import copy
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn

import devices
import gatherops
import random_models

DEFAULT_MODEL = "SenseTime/deformable-detr"
# Of the largest logit or box coordinate. Float32 rounding stays far below it.
SAME_ANSWER = 1e-3


@dataclass
class Detector:
    """A model with its pre- and post-processing."""

    model: Any
    processor: Any
    pretrained: bool


@dataclass
class Runs:
    """A model's timings, and its latest output."""

    model: nn.Module
    device: torch.device
    seconds: list[float] = field(default_factory=list)
    operator_seconds: list[float] = field(default_factory=list)
    output: Any = None

    def __post_init__(self) -> None:
        for module in self.model.modules():
            if type(module).__name__ == "MultiScaleDeformableAttention":
                module.register_forward_pre_hook(lambda *_: self._clock(-1))
                module.register_forward_hook(lambda *_: self._clock(+1))

    def _clock(self, sign: int) -> None:
        self.operator_seconds[-1] += sign * devices.clock(self.device)

    def run(self, inputs: dict[str, Tensor]) -> None:
        """Time one more call."""
        self.operator_seconds.append(0.0)
        start = devices.clock(self.device)
        with torch.inference_mode():
            self.output = self.model(**inputs)
        self.seconds.append(devices.clock(self.device) - start)

    def medians(self) -> tuple[float, float]:
        """The whole model's time and the operator's, without the first call."""
        return statistics.median(self.seconds[1:]), statistics.median(self.operator_seconds[1:])


def load_pretrained(name: str) -> Detector:
    """Load from the Hugging Face hub or a folder."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    return Detector(model.eval(), transformers.AutoImageProcessor.from_pretrained(name), True)


def make_random() -> Detector:
    """Deformable DETR with a ResNet-50, at full size, with seeded random weights."""
    return Detector(
        random_models.deformable_detr(), transformers.DeformableDetrImageProcessor(), False
    )


def choose_detector(name: str | None) -> Detector:
    """The named model; or the default one, with random weights if it cannot be downloaded."""
    if name == "random":
        return make_random()
    try:
        return load_pretrained(name or DEFAULT_MODEL)
    except (OSError, ValueError) as error:
        if name is not None:
            raise SystemExit(f"Could not load the model {name}: {error}") from None
        print(f"Could not download {DEFAULT_MODEL}.")
        return make_random()


def load_photograph(path: Path | None) -> Image.Image:
    """The user's photograph, or one that scikit-image ships."""
    if path is None:
        import skimage.data

        return Image.fromarray(skimage.data.coffee())
    try:
        image = ImageOps.exif_transpose(Image.open(path))
    except OSError as error:
        raise SystemExit(f"Could not read the photograph {path}: {error}") from None
    # Pillow's conversion would clip wider numbers at 255.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise SystemExit(f"The photograph {path} does not say what is white; save it in 8 bits.")
    return image.convert("RGB")


def draw_boxes(detector: Detector, output: Any, image: Image.Image, threshold: float) -> int:
    """Draw the detections onto `image`, and return how many there are."""
    (found,) = detector.processor.post_process_object_detection(
        output, threshold=threshold, target_sizes=[(image.height, image.width)]
    )
    names = detector.model.config.id2label
    canvas = ImageDraw.Draw(image)
    for box, label, score in zip(
        *(found[k].tolist() for k in ("boxes", "labels", "scores")), strict=True
    ):
        canvas.rectangle(box, outline="lime", width=2)
        caption = f"{names[label]} {score:.2f}"
        canvas.text((box[0] + 4, box[1] + 2), caption, stroke_width=2, stroke_fill="black")
    return len(found["boxes"])


def report(stock: Runs, patched: Runs) -> bool:
    """Print the comparison, and return whether the answers agree."""
    print(f"\n{'':8}{'model':>10}{'deformable attention':>24}{'share':>8}")
    for name, runs in (("stock", stock), ("patched", patched)):
        whole, operator = runs.medians()
        print(f"{name:8}{whole * 1e3:7.0f} ms{operator * 1e3:21.1f} ms{operator / whole:8.1%}")
    gains = [
        f"{a / b:.2f}x" if b else "-"
        for a, b in zip(stock.medians(), patched.medians(), strict=True)
    ]
    print(f"{'faster':8}{gains[0]:>10}{gains[1]:>24}\n")

    same = True
    for name in ("logits", "pred_boxes"):
        difference = float((stock.output[name] - patched.output[name]).abs().max())
        largest = float(stock.output[name].abs().max())
        print(f"Largest difference in {name}: {difference:.1e} (largest value {largest:.2f})")
        same &= difference <= SAME_ANSWER * largest
    return same


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, help="default: a cup of coffee")
    parser.add_argument(
        "--model", help=f"a hub name, a folder or 'random' (default {DEFAULT_MODEL})"
    )
    parser.add_argument("--output", type=Path, default=Path("detections.png"))
    parser.add_argument("--threshold", type=float, default=0.5, help="the lowest score to draw")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each model")
    devices.add_option(parser)
    options = parser.parse_args()
    if options.runs < 1:
        parser.error(f"--runs must be at least 1, got {options.runs}")
    if not options.output.parent.is_dir():
        parser.error(f"--output must be in a folder that exists, got {options.output}")
    return options


def main() -> int:
    """Run the comparison; the status is 1 if the answers differ."""
    options = parse_arguments()
    image = load_photograph(options.photograph)
    device = devices.choose(options.device)
    detector = choose_detector(options.model)
    detector.model.to(device)
    inputs = detector.processor(images=image, return_tensors="pt").to(device)
    weights = "pretrained weights" if detector.pretrained else "SEEDED RANDOM weights"
    height, width = inputs["pixel_values"].shape[2:]
    print(f"{type(detector.model).__name__} with {weights}, on {width} x {height} pixels.")

    model = copy.deepcopy(detector.model)
    layers = gatherops.patch(model).replaced["deform_attn"]
    print(f"Patched {layers} layers. Timing", end="", flush=True)
    stock, patched = Runs(detector.model, device), Runs(model, device)
    for _ in range(1 + options.runs):
        for runs in (stock, patched):
            runs.run(inputs)
            print(".", end="", flush=True)
    print()

    same = report(stock, patched)
    if detector.pretrained:
        count = draw_boxes(detector, patched.output, image, options.threshold)
        image.save(options.output, format="PNG")
        print(f"Drew {count} boxes into {options.output}.")
    else:
        print("Random weights detect nothing, so no boxes are drawn. --model takes a checkpoint.")
    if not same:
        print("The answers differ by more than rounding explains.", file=sys.stderr)
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
