site_name: bayes_cl
theme: readthedocs
hooks: [.ci/public_names.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: true
            separate_signature: true
            show_source: false
            heading_level: 3
markdown_extensions:
  - tables
  - fenced_code
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials: [tutorial-weekly.md, tutorial-series.md, tutorial-network.md]
  - Learning: [models.md, auto.md, revising.md, checkpoints.md, speed.md]
  - Your models and data: [programs.md, hierarchies.md, dependent.md, series.md, latents.md, networks.md, tables.md, sklearn.md]
  - Schemes: [schemes.md, vcl.md, laplace.md, adf.md, smc.md, nuts.md, owm.md, coresets.md]
  - Judging a result: [compare.md, checks.md, audit.md, arviz.md, pruning.md, gotchas.md]
  - Results: [results-streaming.md, results-series.md, results-hierarchies.md, results-programs.md, results-networks.md, results-speed.md]
  - Reference: [api.md, limits.md, changelog.md, architecture.md]
