# These are the pinned tools in .venv, so a commit and CI always agree.
repos:
  - repo: local
    hooks:
      - id: format
        name: clang-format and ruff
        entry: make format
        language: system
        types_or: [python, c, c++, cuda]
        pass_filenames: false
      - id: ruff
        name: ruff check
        entry: .venv/bin/ruff check
        language: system
        types: [python]
      - id: private-names
        name: torch's private names
        entry: python3 tools/private_names.py
        language: system
        types: [python]
        pass_filenames: false
