# The checks of .ci/run. run.py installs the tools into .venv, at the versions in pyproject.toml.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, import contracts and mypy
        entry: python3 run.py lint
        language: system
        pass_filenames: false
        files: \.(py|toml)$
        stages: [pre-commit]
      - id: bounds
        name: property tests with bounds checks
        entry: python3 run.py bounds
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
      - id: test
        name: tests
        entry: python3 run.py test
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
