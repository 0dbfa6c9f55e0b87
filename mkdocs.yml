site_name: gatherops
site_dir: build/site
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
