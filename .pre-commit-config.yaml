# The hooks use the tools of the active environment, as .ci/lint does: pip install -e ".[lint]"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: lint-imports
        name: layers of imports
        entry: lint-imports
        language: system
        files: ^(mvca_dask/|pyproject\.toml$)
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(mvca_dask/|pyproject\.toml$)
        pass_filenames: false
