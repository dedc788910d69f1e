site_name: jaxunfold
site_description: Differentiable unfolding of detector-smeared spectra, in JAX

theme:
  name: material
  font: false  # the site then loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Start: index.md
  - Unfolding:
      - choosing.md
      - events.md
      - unbinned.md
      - responses.md
      - systematics.md
      - results.md
      - figures.md
      - validation.md
      - recipes.md
      - flux-points.md
      - files.md
      - cli.md
      - analysis.md
      - Migrating: migrating.md
  - How it works:
      - method.md
      - strict.md
      - benchmarks.md
  - Models of your own:
      - model.md
      - fitting.md
      - splines.md
      - gradients.md
      - scale.md
  - Notebooks:
      - notebooks/muon_flux.md
      - notebooks/cross_section.md
      - notebooks/jets.md
      - notebooks/muon_capture.md
      - notebooks/learned_observable.md
      - notebooks/large_scan.md
  - API reference:
      - All names: api.md
      - reference/detector.md
      - reference/model.md
      - reference/methods.md
      - reference/results.md
      - reference/files.md
      - reference/plots.md
      - reference/extending.md
  - The project:
      - architecture.md
      - format.md
      - CHANGELOG.md

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [jaxunfold, notebooks]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_", "!^(from_parts|on_exposure|summary|facts|table)$"]
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
