site_name: gatherops
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [tools/site_hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
extra_css: [tables.css]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn}
not_in_nav: /source/
nav:
  - Home: index.md
  - install.md
  - support.md
  - guarantees.md
  - troubleshooting.md
  - Operators:
      - operators/deform_attn.md
      - operators/sparse.md
      - operators/attention.md
      - operators/rope.md
      - operators/boxes.md
      - operators/points.md
      - operators/pytorch.md
      - api.md
  - Moving over:
      - migrate/models.md
      - migrate/toolboxes.md
      - migrate/spconv.md
      - migrate/minkowski.md
      - migrate/torchsparse.md
      - migrate/mmcv.md
      - migrate/flash_attn.md
      - migrate/mx_driving.md
  - Deploying:
      - deploy/vllm.md
      - deploy/export.md
      - deploy/onnx_operators.md
      - deploy/c_and_cpp.md
      - deploy/cuda.md
      - deploy/distributed.md
  - benchmarks.md
  - changelog.md
  - Internals:
      - contributing.md
      - internals/architecture.md
      - internals/kernels.md
      - internals/cuda_kernels.md
      - internals/hopper.md
      - internals/cuda_testing.md
      - internals/softgpu.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
