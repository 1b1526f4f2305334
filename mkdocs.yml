site_name: upweight
site_description: Recency-weighted models, judged by walk-forward test.
site_dir: build/site
use_directory_urls: false  # the site also opens from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [src]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]
extra_css: [style.css]

markdown_extensions:
  - admonition
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warnings: false}
            filters: ["!^_"]
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - start/install.md
      - start/tutorial.md
      - start/concepts.md
  - How-to:
      - how-to/backtest.md
      - how-to/predict.md
      - how-to/forecast.md
      - how-to/events.md
      - how-to/risk.md
      - how-to/drift.md
      - how-to/daily.md
      - how-to/features.md
      - how-to/models.md
      - how-to/decays.md
      - how-to/read-files.md
      - how-to/command-line.md
      - how-to/reports.md
      - how-to/large-data.md
      - how-to/scikit-learn.md
      - how-to/tidymodels.md
  - Examples:
      - examples/chicago.md
      - examples/chicks.md
      - examples/stocks.md
      - examples/football.md
  - Reference:
      - reference/workflows.md
      - reference/evaluation.md
      - reference/forecasting.md
      - reference/tracking.md
      - reference/drift.md
      - reference/steps.md
      - reference/decays.md
      - reference/models.md
      - reference/uncertainty.md
      - reference/algorithms.md
      - reference/reading.md
      - reference/saved-fits.md
      - reference/plots.md
      - reference/large-data.md
      - reference/commands.md
      - reference/limits.md
      - reference/errors.md
  - Methods:
      - methods/index.md
      - methods/learned-decay.md
      - methods/uncertainty.md
      - methods/evaluation.md
      - methods/forecasting.md
      - performance.md
  - Development:
      - architecture.md
      - migrations.md
