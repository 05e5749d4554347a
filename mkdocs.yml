site_name: sonorant
site_description: Bayesian sequence models for speech and other time series
# Pages then open from a folder too, with no server.
use_directory_urls: false
exclude_docs: "*.py"

theme:
  name: readthedocs
  # Code is coloured as the site is built, so a page loads no script from elsewhere.
  highlightjs: false
extra_css: [manual.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - install.md
      - choosing.md
      - glossary.md
      - Coming from:
          - hmmlearn: from/hmmlearn.md
          - dynamax: from/dynamax.md
          - ssm: from/ssm.md
          - depmixS4: from/depmixs4.md
          - Praat: from/praat.md
          - Montreal Forced Aligner: from/mfa.md
          - Features side by side: other-libraries.md
  - Tutorials:
      - tutorials/sounds.md
      - tutorials/vowels.md
      - tutorials/covariates.md
      - tutorials/comparison.md
      - tutorials/own-program.md
  - Models:
      - hmm.md
      - families.md
      - priors.md
      - durations.md
      - lds.md
      - factors.md
      - supervector.md
      - phone-loop.md
      - tube.md
      - programs.md
      - adding-a-model.md
  - Speech:
      - alignment.md
      - vowels.md
      - recognition.md
      - segment-model.md
      - articulation.md
      - separation.md
      - structure.md
  - Working:
      - fitting.md
      - workflow.md
      - formats.md
      - command-line.md
      - scale.md
      - kernels.md
      - architecture.md
  - API:
      - api.md
      - reference/sonorant.md
      - reference/models.md
      - reference/inference.md
      - reference/kernels.md
      - reference/distributions.md
      - reference/plots.md
      - reference/voice.md
      - reference/recognition.md
      - reference/articulation.md
      - reference/separation.md
      - reference/structure.md
  - benchmarks.md
