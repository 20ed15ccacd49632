"""Finding the manager that `FILE_OR_MODULE[:NAME]` names."""

from controllerkit._loading import check_file, load_manager, load_target

__all__ = ["check_file", "load_manager", "load_target"]
