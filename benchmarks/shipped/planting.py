"""Plant a fault: its module is imported from an altered temporary copy, and the installed library stays as it is."""

import importlib
import importlib.machinery
import importlib.util
import sys


def alter(source, fault):
    parts = source.split(fault.old)
    which, count = fault.at
    if len(parts) - 1 != count:
        raise ValueError(f"{fault.old!r} occurs {len(parts) - 1} times in {fault.module}, not {count}")
    return fault.old.join(parts[:which]) + fault.new + fault.old.join(parts[which:])


class _Finder:
    def __init__(self, fault, copy):
        self.fault, self.copy = fault, copy

    def find_spec(self, name, path, target=None):
        if name != self.fault.module:
            return None
        source = importlib.machinery.PathFinder.find_spec(name, path).loader.get_source(name)
        self.copy.write_text(alter(source, self.fault), encoding="utf-8")
        return importlib.util.spec_from_file_location(name, self.copy)


def plant(fault, folder):
    """Import the fault's module from a copy in `folder`. Call it before anything else imports that module."""
    copy = folder / f"{fault.name}.py"
    sys.meta_path.insert(0, _Finder(fault, copy))
    if importlib.import_module(fault.module).__file__ != str(copy):
        raise RuntimeError(f"{fault.module} was imported before the fault was planted")
