site_name: bayes_cl
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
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
  - Tutorials: [tutorial-hierarchy.md, tutorial-network.md, tutorial.md]
  - Schemes: [auto.md, schemes.md, vcl.md, laplace.md, adf.md, smc.md, nuts.md, owm.md, coresets.md, revising.md]
  - Your models and data: [models.md, programs.md, dependent.md, latents.md, networks.md, tables.md, sklearn.md]
  - Experiments: [compare.md]
  - Diagnostics: [checks.md, audit.md, arviz.md, pruning.md, gotchas.md]
  - Results: [results-streaming.md, results-programs.md, results-networks.md, results-speed.md]
  - Reference: [api.md, limits.md, checkpoints.md, changelog.md, architecture.md]
