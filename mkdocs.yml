# The API reference. The rest of docs/ is the manual, which is read as Markdown.
site_name: lodflow API reference
docs_dir: docs/api
site_dir: build/api
strict: true
theme:
  name: readthedocs
nav:
  - index.md
  - ops.md
  - nn.md
  - models.md
  - optim.md
  - metrics.md
  - io.md
  - datasets.md
  - distributed.md
  - torch.md
  - errors.md
  - extend.md
  - backends.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/griffe_runtime.py]
            preload_modules: [lodflow_core, lodflow_ops, lodflow_datasets]
            docstring_style: null
            filters: ["!^_"]
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
