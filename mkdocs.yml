site_name: ppl-models
site_description: Latent-variable models of text, as Pyro model/guide pairs
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warnings: false }
            docstring_section_style: list  # a table would call arguments that share a line required
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            members: false

nav:
  - index.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/read-a-corpus.md
      - tutorials/own-guide.md
      - tutorials/own-model.md
      - tutorials/text-vae.md
      - tutorials/svi-script.md
      - tutorials/pyro-program.md
  - Models:
      - models/ht-hvae.md
      - models/optimus.md
      - models/hvae.md
      - models/arae.md
      - models/gmvae.md
      - models/norbert.md
      - models/seq2seq.md
      - models/linear-gaussian.md
  - How to:
      - how-to/data.md
      - how-to/training.md
      - how-to/scoring.md
      - how-to/generation.md
      - how-to/topics.md
      - how-to/diagnostics.md
      - how-to/guides.md
      - how-to/own-model.md
      - how-to/pyro-programs.md
      - how-to/layer.md
      - how-to/scale.md
      - how-to/sharing.md
  - Results:
      - results/index.md
      - results/ht-hvae.md
      - results/norbert.md
      - results/topics.md
      - results/pyro.md
      - results/speed.md
  - Reference:
      - glossary.md
      - reference/commands.md
      - reference/python.md
      - reference/formats.md
  - contributing.md
