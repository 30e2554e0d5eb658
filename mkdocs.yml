site_name: keras_attention
theme:
  name: readthedocs
  highlightjs: false # it would come from the network
use_directory_urls: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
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
