"""Makes every Python process load the relinked module, and prepares torch once it is imported."""

import importlib.machinery
import importlib.util
import os
import sys


class _Finder:
    def find_spec(self, name, path, target=None):
        if name == "gatherops._C":
            return importlib.util.spec_from_file_location(
                name, f"{os.environ['SOFTGPU_OUT']}/lib_C.so"
            )
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_prepare(module):
                execute(module)
                importlib.import_module("softgpu_torch").install()

            spec.loader.exec_module = execute_and_prepare
        return spec


sys.meta_path.insert(0, _Finder())
