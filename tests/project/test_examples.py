import importlib
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from gatherops import _C
from helpers import ROOT, run_python
from tiny_detectors import build
from tiny_language_models import build as build_language_model

DETECT = ROOT / "examples" / "detect.py"


@pytest.mark.slow
def test_detect_compares_and_draws_with_a_checkpoint(tmp_path):
    build("deformable_detr")[0].save_pretrained(tmp_path)
    size = {"shortest_edge": 96, "longest_edge": 160}
    transformers.DeformableDetrImageProcessor(size=size).save_pretrained(tmp_path)
    Image.new("L", (300, 200), 90).save(tmp_path / "grey.jpg")

    options = ["--model", tmp_path, "--threshold", "0", "--runs", "1"]
    output = run_python(DETECT, "grey.jpg", *options, cwd=tmp_path).stdout
    assert "Patched 3 layers" in output
    assert re.search(r"patched +\d+ ms +[\d.]+ ms +[\d.]+%", output)
    assert "Largest difference in logits" in output
    picture = Image.open(tmp_path / "detections.png")
    assert picture.size == (300, 200)
    assert (0, 255, 0) in [colour for _, colour in picture.getcolors(60_000)]


@pytest.mark.slow
def test_detect_names_a_photograph_that_it_cannot_read(tmp_path):
    (tmp_path / "notes.jpg").write_text("not a picture")
    process = run_python(DETECT, "notes.jpg", status=1, cwd=tmp_path)
    assert "Could not read the photograph notes.jpg" in process.stderr


@pytest.mark.slow
def test_generate_compares_tokens_with_a_checkpoint(tmp_path):
    build_language_model("llama", vocab_size=384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    options = ["--model", tmp_path, "--long", "300", "--tokens", "4"]
    output = run_python(ROOT / "examples" / "generate.py", *options).stdout
    assert "Patched 2 attention and 2 rotary layers" in output
    assert output.count("The greedy tokens are the same.") == 2


def test_lidar_backbone_agrees_with_pytorch_on_a_scan_from_a_file(tmp_path):
    (torch.randn(3000, 4) * 0.5).numpy().tofile(tmp_path / "scan.bin")
    example = ROOT / "examples" / "lidar_backbone.py"
    output = run_python(example, tmp_path / "scan.bin", "--columns", "4", "--runs", "1").stdout
    assert float(re.search(r"Largest difference: (\S+)", output)[1]) < 1e-4
    if _C.cuda_refusal() is None:
        assert "Running on cuda" in output
    else:
        assert "No GPU is usable: " in output
        assert f"Running on the CPU: {_C.current_backend()}" in output
        assert "Cannot run on cuda: " in run_python(example, "--device", "cuda", status=1).stderr
    (tmp_path / "scan.bin").write_bytes(b"short")
    assert "records of float32" in run_python(example, tmp_path / "scan.bin", status=1).stderr


@pytest.mark.slow
def test_segment_learns_and_draws(tmp_path):
    example = ROOT / "examples" / "segment.py"
    output = run_python(example, "--steps", "25", "--device", "cpu", cwd=tmp_path).stdout
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 70
    colours = Image.open(tmp_path / "segmentation.png").getcolors(10_000)
    assert sum(pixels > 500 for pixels, _ in colours) == 5  # White, and the four classes.


@pytest.mark.slow
def test_lidar_detect_finds_cars_and_draws_them(tmp_path):
    output = run_python(
        ROOT / "examples" / "lidar_detect.py", "--device", "cpu", cwd=tmp_path
    ).stdout
    found, cars, others = map(
        int, re.search(r"found (\d+) of (\d+) .* (\d+) other", output).groups()
    )
    assert found > 0.75 * cars
    assert others < 0.25 * cars
    colours = {colour for _, colour in Image.open(tmp_path / "lidar_boxes.png").getcolors(10_000)}
    assert {(255, 0, 0), (0, 128, 0), (128, 128, 128)} <= colours


def test_a_photograph_of_16_bits_keeps_its_greys(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    ramp = np.tile(np.arange(256, dtype=np.uint16), (8, 1))
    Image.fromarray(ramp * 257).save(tmp_path / "ramp.png")
    Image.fromarray(ramp.astype(np.float32)).save(tmp_path / "ramp.tiff")
    load = importlib.import_module("detect").load_photograph
    assert (np.asarray(load(tmp_path / "ramp.png"))[..., 0] == ramp).all()
    with pytest.raises(SystemExit, match="what is white"):
        load(tmp_path / "ramp.tiff")
