# Zensical builds the site from what `python -m docs.prepare` has written. `make docs` runs both.
site_name: keras_attention
docs_dir: build/docs
theme:
  font: false # it would come from the network
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme)"
      toggle: { icon: material/brightness-auto, name: Switch to light }
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/brightness-7, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/brightness-4, name: Follow the system }
extra:
  # offline_search.py writes this. Unless one has "iframe-worker" in its name, the theme fetches its own.
  polyfills: [in-place-of-iframe-worker.js]
markdown_extensions:
  - toc:
      permalink: true
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search:
      separator: '[\s\-.,:;=()\[\]"`/]+' # with the dot, so that "Generator" finds ka.Generator
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs.prepare.docstrings]
            members: false # reference.py gives each an entry
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_docstring_attributes: false
            show_labels: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 80
            merge_init_into_class: true
            docstring_section_style: list
nav:
  - Start:
      - Overview: index.md
      - programs.md
      - install.md
  - Tutorials:
      - tutorials/1_copying.md
      - tutorials/2_translating.md
      - tutorials/3_your_own_model.md
  - Build a model:
      - layers.md
      - masks.md
      - positions.md
      - extending.md
      - migration.md
  - Use a model:
      - text.md
      - generation.md
      - inspection.md
      - saving.md
  - Scripts and figures:
      - training.md
      - why-attention.md
      - performance.md
  - Reference:
      - reference.md
      - changelog.md
      - contributing.md
extra_css: [site.css]
