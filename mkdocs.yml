site_name: keras_attention
theme:
  name: material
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
hooks:
  - docs/hooks/offline_search.py
  - docs/hooks/reference.py
  - docs/hooks/tutorials.py
exclude_docs: hooks/
extra:
  # offline_search.py writes this. Unless one has "iframe-worker" in its name, the theme fetches its own.
  polyfills: [assets/in-place-of-iframe-worker.js]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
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
  - index.md
  - programs.md
  - Tutorials:
      - tutorials/1_copying.md
      - tutorials/2_translating.md
      - tutorials/3_your_own_model.md
  - Guide:
      - layers.md
      - masks.md
      - positions.md
      - modern.md
      - stateful.md
      - extending.md
      - recipes.md
      - migration.md
      - inspection.md
      - generation.md
      - streaming.md
      - keras-hub.md
      - saving.md
      - runtimes.md
  - Examples:
      - examples.md
      - training.md
      - why-attention.md
  - Reference:
      - reference.md
      - performance.md
      - limits.md
      - contributing.md
extra_css: [site.css]
