"""Installs the stand-in once torch is imported. Python runs this at start-up, in children too."""

import importlib.machinery
import sys


class AfterTorch:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            import_torch = spec.loader.exec_module

            def import_and_install(module):
                import_torch(module)
                from tests.stand_in import operators, profiler

                operators.install()
                profiler.install()

            spec.loader.exec_module = import_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
