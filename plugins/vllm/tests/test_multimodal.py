"""A tiny Qwen2-VL, whose image tokens have a position on each of three axes."""

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from vllm import SamplingParams

from engines import SMALL, log_probabilities, seeded, started

SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def tiny_processor():
    words = [*SPECIAL, *(f"w{i}" for i in range(len(SPECIAL), SMALL["vocab_size"]))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, SPECIAL[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIAL)
    return tf.Qwen2VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(min_pixels=28**2, max_pixels=200**2),
        video_processor=tf.Qwen2VLVideoProcessor(),
        tokenizer=tf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=SPECIAL[0]),
    )


def test_an_image_gives_transformers_tokens(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    text = {
        "intermediate_size": 128,
        "num_key_value_heads": 2,
        "rope_parameters": rope,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = tf.Qwen2VLConfig(
        text_config=SMALL | text,
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2},
        vision_start_token_id=1,
        vision_end_token_id=2,
        image_token_id=3,
        video_token_id=4,
    )
    stock, processor = seeded(config, tf.AutoModelForImageTextToText), tiny_processor()
    stock.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(112, 168, 3), dtype=np.uint8)
    )
    prompt = "w9 w8 <|vision_start|><|image_pad|><|vision_end|> w7 w6 w5"
    sampling = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    limits = {
        "max_model_len": 128,
        "max_num_batched_tokens": 16,
        "limit_mm_per_prompt": {"image": 1, "video": 0},
    }
    with started(str(tmp_path), **limits) as engine:
        (result,) = engine.generate(
            {"prompt": prompt, "multi_modal_data": {"image": image}}, sampling
        )
        assert any(engine.apply_model(lambda model: "Multimodal" in str(model)))

    inputs = processor(text=prompt, images=image, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == result.prompt_token_ids
    kinds = torch.nn.functional.pad(inputs.mm_token_type_ids, (0, 11))
    expected, served = log_probabilities(
        stock,
        result,
        pixel_values=inputs.pixel_values,
        image_grid_thw=inputs.image_grid_thw,
        mm_token_type_ids=kinds,
    )
    assert list(result.outputs[0].token_ids) == expected.argmax(-1).tolist()
    torch.testing.assert_close(served, expected.amax(-1), rtol=0, atol=1e-3)
