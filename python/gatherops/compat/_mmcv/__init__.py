"""The compiled extensions of mmcv, Deformable DETR and Grounding DINO."""
