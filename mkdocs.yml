site_name: gpt1
strict: true
use_directory_urls: false  # so that the built site opens from a disk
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
  - toc:
      permalink: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            allow_inspection: false  # the source is parsed, never imported
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_bases: false
            show_source: false
            filters: ["!^_"]

nav:
  - README.md
  - Models:
      - model.md
      - transformers.md
      - encoders.md
      - checkpoints.md
      - tokenizer.md
      - generation.md
  - Training:
      - training.md
      - pretraining.md
      - corpus.md
      - finetuning.md
      - tasks.md
  - Kernels:
      - kernels.md
      - porting.md
      - performance.md
  - troubleshooting.md
  - API reference:
      - api/gpt1.md
      - api/tasks.md
      - api/kernels.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
      - testing.md
      - CHANGELOG.md
