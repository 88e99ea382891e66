"""A library's source at one revision, taken from its clone."""

import subprocess

# These import compiled code or whole models, which the kernels do not need.
PLAIN_INITS = {"mamba_ssm": "", "flash_attn": "", "fla": '__version__ = "0"'}


def checked_out(fix, revision, options):
    """The folder from which the package is imported. It is kept for the next run."""
    tree = options.out / "trees" / revision.replace("^", "-parent")
    if not tree.exists():
        command = ["git", "-C", options.folder / fix.repository, "archive", revision, fix.package]
        archive = subprocess.run(command, capture_output=True, check=True).stdout
        tree.mkdir(parents=True)
        subprocess.run(["tar", "x", "-C", tree], input=archive, check=True)
        if fix.package in PLAIN_INITS:
            (tree / fix.package / "__init__.py").write_text(PLAIN_INITS[fix.package])
    return (tree / fix.package).parent.resolve()
