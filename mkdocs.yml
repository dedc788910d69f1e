site_name: jaxunfold
site_description: Differentiable unfolding of detector-smeared spectra, in JAX

theme:
  name: material
  font: false  # the site then loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, navigation.tabs]
extra_css: [style.css]

nav:
  - Start: index.md
  - Tutorials:
      - tutorials/first-unfolding.md
      - tutorials/errors-and-limits.md
      - tutorials/choosing-bins.md
      - tutorials/systematics.md
      - tutorials/paper.md
      - notebooks/jets.md
      - notebooks/large_scan.md
      - notebooks/learned_observable.md
      - Whole analyses:
          - notebooks/muon_flux.md
          - notebooks/cross_section.md
          - notebooks/muon_capture.md
  - How to:
      - how-to/choose-a-method.md
      - how-to/root-histograms.md
      - how-to/flux-points.md
      - how-to/responses.md
      - how-to/systematics.md
      - how-to/universes.md
      - how-to/results.md
      - how-to/validation.md
      - how-to/figures.md
      - how-to/publish.md
      - how-to/models.md
      - how-to/splines.md
      - how-to/gradients.md
      - how-to/large-jobs.md
      - how-to/extending.md
      - how-to/migrating.md
  - Explanations:
      - explanation/method.md
      - explanation/coverage.md
      - explanation/limits.md
      - explanation/strict.md
      - explanation/responses.md
      - explanation/systematics.md
      - explanation/correlations.md
      - explanation/unbinned.md
      - explanation/model.md
      - explanation/training.md
      - benchmarks.md
      - architecture.md
  - Reference:
      - reference/index.md
      - reference/detector.md
      - reference/model.md
      - reference/methods.md
      - reference/results.md
      - reference/files.md
      - reference/plots.md
      - reference/extending.md
      - reference/cli.md
      - reference/analysis-file.md
      - reference/inputs.md
      - reference/format.md
      - reference/sizes.md
      - CHANGELOG.md

hooks: [docs/building/hooks.py, docs/building/formulas.py]
exclude_docs: |
  /building/
  /figures/
watch: [jaxunfold, notebooks]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - autorefs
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
            show_source: false
