site_name: mx_tensor
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
# So that the site can be read from the disk, with no server.
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "!^fsdp_"]
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - models.md
      - command-line.md
      - generation.md
      - kv-cache.md
      - migrating.md
      - NVFP4: nvfp4.md
      - calibration.md
      - Rotations: rotations.md
      - checkpoints.md
      - gguf.md
      - layouts.md
      - transformers.md
      - diffusers.md
      - other-libraries.md
      - experts.md
      - fine-tuning.md
      - training.md
      - distributed.md
      - tensors.md
  - Measurements:
      - accuracy.md
      - performance.md
      - hardware.md
  - Reference:
      - numerics.md
      - routes.md
      - api.md
      - glossary.md
      - development.md
