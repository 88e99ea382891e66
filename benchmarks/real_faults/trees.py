"""A library's source at one revision, taken from its clone."""

import subprocess

# These import compiled code or whole models, which the kernels do not need.
PLAIN_INITS = {"mamba_ssm": "", "flash_attn": "", "fla": '__version__ = "0"'}


def _archive(fix, revision, folder):
    def git(*args):
        return subprocess.run(["git", "-C", folder / fix.repository, *args], capture_output=True, check=True).stdout

    paths = [f"{fix.package}/{part}" for part in fix.parts] or [fix.package]
    present = git("ls-tree", "--name-only", revision, *paths).splitlines()  # not every revision has every part
    return git("archive", revision, *present)


def _complete(package, stand_ins):
    """Adds the stand-ins to the parts of a package, and an empty `__init__.py` to each folder that lacks one."""
    for path, source in stand_ins.items():
        (package / path).resolve().parent.mkdir(parents=True, exist_ok=True)
        (package / path).write_text(source)
    for folder in list(package.parent.glob("*/**/")):
        (folder / "__init__.py").touch()


def checked_out(fix, revision, options):
    """The folder from which the package is imported. It is kept for the next run."""
    tree = options.out / "trees" / revision.replace("^", "-parent")
    if not tree.exists():
        archive = _archive(fix, revision, options.folder)
        tree.mkdir(parents=True)
        subprocess.run(["tar", "x", "-C", tree], input=archive, check=True)
        if fix.package in PLAIN_INITS:
            (tree / fix.package / "__init__.py").write_text(PLAIN_INITS[fix.package])
        if fix.parts:
            _complete(tree / fix.package, fix.stand_ins)
    return (tree / fix.package).parent.resolve()
