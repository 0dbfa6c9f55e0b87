"""A tiny configuration of every transformers family that has deformable attention."""

import copy

import pytest
import torch
import transformers

SIDE = 64

SWIN = {
    "model_type": "swin",
    "embed_dim": 8,
    "depths": [1, 1, 1, 1],
    "num_heads": [1, 1, 1, 1],
    "window_size": 2,
    "image_size": SIDE,
    "out_indices": [2, 3, 4],
}
RESNET = {
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 32, 64],
    "depths": [1, 1, 1, 1],
    "out_indices": [2, 3, 4],
}
HGNET = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 8, 16, 32],
    "stage_mid_channels": [8, 8, 8, 8],
    "stage_out_channels": [8, 16, 32, 64],
    "hidden_sizes": [8, 16, 32, 64],
    "stage_num_blocks": [1, 1, 1, 1],
    "stage_numb_of_layers": [1, 1, 1, 1],
    "out_indices": [2, 3, 4],
}
TEXT = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIDE,
    "patch_size": 8,
    "out_indices": [1, 2],
}

DETR = {
    "d_model": 32,
    "num_queries": 6,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
DINO = DETR | {
    "backbone_config": SWIN,
    "text_config": TEXT | {"model_type": "bert", "vocab_size": 1100},
}
RT = DETR | {
    "backbone_config": HGNET,
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [16, 32, 64],
    "decoder_in_channels": [32, 32, 32],
    "num_denoising": 0,
}
RT_RESNET = RT | {"backbone_config": RESNET | {"model_type": "rt_detr_resnet"}}
LAYOUT = RT | {
    "backbone_config": HGNET | {"out_indices": [1, 2, 3, 4]},
    "x4_feat_dim": 8,
    "mask_feature_channels": [8, 8],
}
LIGHT = {
    "d_model": 32,
    "num_queries": 6,
    "decoder_layers": 2,
    "decoder_ffn_dim": 32,
    "decoder_self_attention_heads": 2,
    "decoder_cross_attention_heads": 4,
    "group_detr": 2,
}
SEGMENTER = {
    "backbone_config": SWIN | {"out_indices": [1, 2, 3, 4]},
    "hidden_dim": 32,
    "num_queries": 6,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "num_attention_heads": 2,
    "encoder_feedforward_dim": 32,
    "dim_feedforward": 32,
}

# Family: the model's class, its number of deformable attention layers, and its configuration.
FAMILIES = {
    "deformable_detr": (
        "DeformableDetrForObjectDetection",
        3,
        DETR | {"backbone_config": RESNET | {"model_type": "resnet"}},
    ),
    "grounding_dino": ("GroundingDinoForObjectDetection", 3, DINO),
    "mm_grounding_dino": ("MMGroundingDinoForObjectDetection", 3, DINO),
    "omdet_turbo": (
        "OmDetTurboForObjectDetection",
        2,
        {
            "backbone_config": SWIN,
            "text_config": TEXT | {"model_type": "clip_text_model", "hidden_size": 24},
            "image_size": SIDE,
            "apply_layernorm_after_vision_backbone": False,
            "encoder_in_channels": [16, 32, 64],
            "vision_features_channels": [32, 32, 32],
            "d_model": 32,
            "decoder_hidden_dim": 32,
            "num_queries": 6,
            "decoder_num_layers": 2,
            "decoder_num_heads": 2,
            "encoder_attention_heads": 2,
            "text_projection_in_dim": 24,
            "text_projection_out_dim": 24,
            "class_embed_dim": 24,
            "task_encoder_hidden_dim": 32,
            "encoder_dim_feedforward": 32,
            "decoder_dim_feedforward": 32,
        },
    ),
    "rt_detr": ("RTDetrForObjectDetection", 2, RT_RESNET),
    "rt_detr_v2": ("RTDetrV2ForObjectDetection", 2, RT_RESNET),
    "rt_detr_v2 discrete": (
        "RTDetrV2ForObjectDetection",
        2,
        RT_RESNET | {"decoder_method": "discrete"},
    ),
    "lw_detr": (
        "LwDetrForObjectDetection",
        2,
        LIGHT
        | {
            "projector_scale_factors": [2.0, 0.5],
            "backbone_config": VIT
            | {"model_type": "lw_detr_vit", "window_block_indices": [0], "num_windows": 4},
        },
    ),
    "rf_detr": (
        "RfDetrForObjectDetection",
        2,
        LIGHT | {"backbone_config": VIT | {"model_type": "rf_detr_dinov2", "num_windows": 2}},
    ),
    "pp_doclayout_v2": (
        "PPDocLayoutV2ForObjectDetection",
        2,
        RT
        | {
            "class_thresholds": [0.0, 0.0],
            "class_order": [0, 1],
            "reading_order_config": TEXT | {"coordinate_size": 4, "shape_size": 8},
        },
    ),
    "pp_doclayout_v3": ("PPDocLayoutV3ForObjectDetection", 2, LAYOUT),
    "pp_doclayout_v4": ("PPDocLayoutV4ForObjectDetection", 2, RT | {"hidden_size": 32}),
    "d_fine": ("DFineForObjectDetection", 2, RT | {"decoder_n_points": [3, 6, 3]}),
    "deimv2": ("Deimv2ForObjectDetection", 2, RT | {"decoder_n_points": [3, 6, 3]}),
    "mask2former": (
        "Mask2FormerForUniversalSegmentation",
        2,
        SEGMENTER | {"feature_size": 32, "mask_feature_size": 32},
    ),
    "oneformer": (
        "OneFormerForUniversalSegmentation",
        2,
        SEGMENTER | {"conv_dim": 32, "mask_dim": 32},
    ),
}


def build(family, **changes):
    """The model in eval mode, its inputs, and its number of deformable attention layers."""
    name, layers, settings = FAMILIES[family]
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    config = model_class.config_class.from_dict(copy.deepcopy(settings) | changes)
    model = model_class(config).eval()
    with torch.no_grad():
        # Fresh weights sample exactly at pixel centres with even weights, which would hide faults,
        # and put the location gradient on its jumps.
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model, _inputs(family), layers


def _inputs(family):
    width = SIDE if family in ("lw_detr", "rf_detr", "omdet_turbo") else SIDE + 32
    inputs = {"pixel_values": torch.randn(2, 3, SIDE, width)}
    if "grounding_dino" in family:
        inputs["input_ids"] = torch.tensor([[101, 7, 1012, 9, 1012, 102]] * 2)
    if family == "omdet_turbo":
        for kind, count in (("classes", 4), ("tasks", 2)):
            inputs[f"{kind}_input_ids"] = torch.randint(100, (count, 5))
            inputs[f"{kind}_attention_mask"] = torch.ones(count, 5, dtype=torch.long)
        inputs["classes_structure"] = torch.tensor([2, 2])
    if family == "oneformer":
        inputs["task_inputs"] = torch.randint(3, (2, 77))
    return inputs


def predictions(model, inputs):
    """Boxes or masks, which every layer's deformable attention feeds."""
    output = model(**inputs)
    names = ("pred_boxes", "decoder_coord_logits", "masks_queries_logits")
    return next(output[name] for name in names if name in output)
