"""The torch calls on a map, in a file for each subject. Importing a file enters its rules in the table."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
