"""The module paths that older pickles name, and where each of their objects is now.

Pickle imports a module by its path, so a path that was ever stored must stay importable. Nothing in this table is
imported until a pickle asks for it.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each stored path: the current module, and the current name of each object that was renamed.
MOVED_MODULES: dict[str, tuple[str, dict[str, str]]] = {
    "nonlin.core.storage": ("nonlin", {"restore": "restore_activation"}),
    "nonlin.diagnostics.checking": ("nonlin.diagnostics.accuracy_check", {"Problem": "CheckProblem"}),
    "nonlin.diagnostics.contest": ("nonlin.model_selection", {}),
    "nonlin.diagnostics.contest.preparation": ("nonlin.model_selection.preprocessing", {"Columns": "ColumnSelector"}),
    "nonlin.sklearn.settling": (
        "nonlin.sklearn.auto_tuning",
        {"SettlingClassifier": "AutoTunedClassifier", "SettlingRegressor": "AutoTunedRegressor"},
    ),
    "nonlin.torch.twins": ("nonlin.torch.drop_in_modules", {}),
}


class _MovedModuleImporter:
    """Imports a path in `MOVED_MODULES` as a module that forwards attribute lookups."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED_MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Use the default module type."""

    def exec_module(self, module: ModuleType) -> None:
        current_path, current_names = MOVED_MODULES[module.__name__]
        current_module = importlib.import_module(current_path)

        def get_attribute(name: str) -> object:
            return getattr(current_module, current_names.get(name, name))

        vars(module)["__getattr__"] = get_attribute


def install_finder() -> None:
    sys.meta_path.append(_MovedModuleImporter())
