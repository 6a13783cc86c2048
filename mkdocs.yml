# `mkdocs serve` shows the manual, and `mkdocs build` writes it to site/.
site_name: torchkiln
site_description: Reproducible PyTorch images, and training on rented GPUs
strict: true
use_directory_urls: false # so that the pages also open from disk

theme:
  name: readthedocs
  highlightjs: false # it is loaded from a CDN
  navigation_depth: 3
extra_css:
  - assets/site.css
extra_javascript:
  - assets/search.js

plugins:
  - search
hooks:
  - tools/mkdocs_links.py
markdown_extensions:
  - toc:
      permalink: "#"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Getting started:
      - getting-started/first-image.md
      - getting-started/first-run.md
      - getting-started/rented-gpu.md
  - Guides:
      - Training:
          - guides/training.md
          - guides/image-classification.md
          - guides/text-classification.md
          - guides/objectives.md
          - guides/language-models.md
          - guides/chat.md
          - guides/evaluation.md
          - guides/datasets.md
          - guides/models.md
          - guides/own-code.md
          - guides/own-commands.md
          - guides/multi-gpu.md
          - guides/hyperparameter-search.md
          - guides/migrating.md
      - Runs and results:
          - guides/resuming.md
          - guides/background-runs.md
          - guides/monitoring.md
          - guides/reports.md
          - guides/inference.md
          - guides/object-storage.md
      - Container images:
          - guides/building.md
          - guides/custom-images.md
          - guides/pushing.md
          - guides/mirrors.md
      - Platforms:
          - guides/autodl.md
          - guides/clusters.md
          - guides/without-docker.md
      - guides/troubleshooting.md
  - Concepts:
      - concepts/architecture.md
      - concepts/images.md
      - concepts/reproducibility.md
      - concepts/start-check.md
      - concepts/plan.md
      - concepts/benchmarks.md
      - concepts/emulator.md
  - Reference:
      - reference/settings.md
      - reference/kiln.md
      - reference/torchkiln.md
      - reference/python-api.md
      - reference/matrix.md
      - reference/run-folder.md
      - reference/metrics.md
      - reference/exit-statuses.md
      - reference/compatibility.md
