site_name: Elsewise
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: indigo}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo}
markdown_extensions: [pymdownx.superfences, pymdownx.highlight, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - index.md
  - concepts.md
  - Tutorials: [tutorial-images.md, tutorial-study.md, tutorial-experiments.md, tutorial-screen.md]
  - Guides:
      - data.md
      - tables.md
      - imaging.md
      - images.md
      - volumes.md
      - questions.md
      - hidden-causes.md
      - checks.md
      - discovery.md
      - latent.md
      - explorer.md
      - devices.md
      - other-tools.md
  - Background: [assumptions.md, benchmarks.md, random-problems.md, sources.md]
  - Reference: [interface.md, reference.md, file-format.md, architecture.md]
