"""The flags, and their values in checked form."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from absl import flags

import refops
from checks.cli.values import read_configs, read_params, read_shapes, read_shard, read_sizes, read_words, read_writes
from checks.core.arguments import checked_order, checked_seed, deadline_after, find_op, parse_configs, parse_effort
from checks.core.case import parse_cases
from checks.core.devices import parse_device
from checks.core.errors import UsageError
from checks.core.formats import Format, parse_dtype, parse_precision
from checks.core.words import Effort
from checks.frameworks.registry import parse_framework
from checks.kernels.job import OWN
from checks.kernels.workers import USUAL_TIMEOUT

USAGE = """Is this op right, in value and in gradient, on this device?

  refops --device gpu                          the references themselves, on the GPU and the CPU
  refops --subject torch --op relu,softmax     a library's own ops
  refops --subject my.kernels:relu --op relu   your kernel
  refops --subject k.py:fast --reference k.py:slow --examples k.py:arguments
  refops --problem level1 --subject solutions  files or folders in KernelBench's format

Exits with 0 if all is well, 1 on findings and 2 if it could not run. `python -m checks.run` is the same command."""


def _flags() -> flags.FlagValues:
    values = flags.FlagValues()
    for name, text in {
        "op": "Ops to check, separated by commas. Default: all.",
        "device": "cpu or gpu (gpu:1 for another). A GPU is also compared with the CPU. Default: a GPU if found.",
        "dtype": "Default: float32, bfloat16 and complex64; float32 for your kernel.",
        "case": "Only these case families or named cases.",
        "skip": "Case families that the subject does not claim, such as empty or strided.",
        "writes": "Arguments that your kernel may overwrite, by name or position, or cotangent.",
        "merge": "Combine these JSON reports into one, and run nothing.",
    }.items():
        flags.DEFINE_multi_string(name, [], text, flag_values=values)
    for name, text in {
        "subject": "jax, torch, torch.compile, numpy, cupy, tensorflow, my.module:fn or file.py:fn. Default: refops.",
        "reference": "Your own reference, in JAX or PyTorch, as my.module:fn or file.py:fn. It needs --examples.",
        "examples": "A function, as my.module:fn or file.py:fn, that returns the arguments of one call.",
        "problem": "A problem file in KernelBench's format, or a folder of them. --subject is then the solutions.",
        "sizes": "The sizes that dimensions may take, such as \"{'K': (64, 128), 'T': range(16, 8193, 16)}\".",
        "framework": "The framework of your kernel. Default: the one that it imports.",
        "params": 'The parameters of the reference, such as "axis=-1, keepdims=True".',
        "shapes": 'The only shapes to use, such as "(4, 128)" or "[(4, 128), (128,)]".',
        "precision": "tf32, float16, bfloat16, fast_accum or a relative error, if the subject is meant to have it.",
        "effort": "quick for three shapes, default for about ten, thorough for every case by itself.",
        "configs": "all for each configuration of Triton's tuner, or pins such as \"{'my_kernel': 'BLOCK=128'}\".",
        "known": "A TOML file of known findings, which do not count as failures.",
        "baseline": "An earlier JSON report. Only what is new, worse or no longer checked since then fails.",
        "shard": "i/n: run the i-th of n parts of the work, counting from 1.",
        "json": "Write the report to this file as JSON.",
        "html": "Write the report to this file as one web page.",
        "junit": "Write the report to this file as JUnit XML.",
        "export": "Write the cases to this folder for another program to compute, and run nothing.",
        "judge": "Judge what another program computed for the cases in this folder.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    flags.DEFINE_multi_string(
        "outputs", [], "With --judge: folders of outputs. Two are also compared.", flag_values=values
    )
    for name, text in {
        "strict": "Count notes as failures.",
        "thorough": "Add float16, float64 and complex128, further parameters, second derivatives and the laws.",
        "sweep": "Try every bit pattern of an elementwise op.",
        "notes": "Show every note in full.",
        "list": "List the ops and the case families.",
        "version": "Show the version.",
    }.items():
        flags.DEFINE_bool(name, False, text, flag_values=values)
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", flag_values=values)
    flags.DEFINE_integer(
        "order", None, "0 for values, 1 for first derivatives too (the default), 2 for second.", flag_values=values
    )
    flags.DEFINE_integer("seed", 0, "The seed of the generated inputs. Default: 0.", flag_values=values)
    flags.DEFINE_integer("workers", None, "Processes to run at once. Default: one per core.", 1, flag_values=values)
    text = "Seconds until one call or import counts as hung. Default: 120; with --problem, 600 for each whole problem."
    flags.DEFINE_float("timeout", USUAL_TIMEOUT, text, 0.1, flag_values=values)
    text = "Seconds after which each kernel gets no further case than its first."
    flags.DEFINE_float("budget", None, text, 0, flag_values=values)
    values.set_gnu_getopt()
    return values


def help_text() -> str:
    values = _flags()
    # absl adds a second line to the help of a flag that can be repeated.
    lines = [f"  --{name:<10} {values[name].help.splitlines()[0].rstrip(';')}" for name in values if len(name) > 1]
    return "\n".join([USAGE, "", *lines])


@dataclasses.dataclass(frozen=True)
class Options:
    flags: flags.FlagValues
    ops: list[refops.Op]
    kernel: str | None
    framework: str | None  # None if it has to be guessed from the kernel
    devices: tuple[str, ...]
    dtypes: list[str]
    params: dict[str, Any] | None
    shapes: Any
    only: tuple[str, ...]
    skip: tuple[str, ...]
    order: int
    precision: Format | None
    seed: int
    effort: Effort
    deadline: float
    shard: tuple[int, int]
    writes: tuple[str | int, ...]
    sizes: Any
    configs: Any


def _subject(values: flags.FlagValues) -> tuple[str | None, str | None]:
    subject = (OWN if values.subject is None else values.subject).strip()
    if values.problem is not None:
        return subject, parse_framework(values.framework or "torch")
    if ":" in subject:
        return subject, None if values.framework is None else parse_framework(values.framework)
    if values.framework is not None:
        raise UsageError("--framework describes your own kernel. Give it with --subject my.module:fn, or leave it out.")
    try:
        return None, OWN if subject.lower() == OWN else parse_framework(subject)
    except UsageError as error:
        raise UsageError(f"{str(error).replace('framework', 'subject', 1)} For your kernel: my.module:fn.") from None


def _ops(values: flags.FlagValues, kernel: str | None) -> list[refops.Op]:
    ops = list(dict.fromkeys(map(find_op, read_words(values.op, "op"))))
    if values.reference is not None or values.problem is not None:
        return []
    if kernel and not ops and kernel.rpartition(":")[2] in refops.OPS:
        ops = [refops.OPS[kernel.rpartition(":")[2]]]
    is_about_one = values.params is not None or values.shapes is not None
    if (kernel and len(ops) != 1) or (is_about_one and not ops):
        raise UsageError("Name the one op that is meant, as in --op relu. --list shows them all.")
    return ops or list(refops.OPS.values())


def _require_a_whole_request(values: flags.FlagValues) -> None:
    """The flags for a reference of the user's own."""
    present = {name for name in values if values[name].present}
    own = present & {"reference", "examples", "problem"}
    if own and (others := present & {"merge", "export", "judge", "sweep", "thorough"}):
        raise UsageError(f"--{min(own)} does not go with --{min(others)}. Leave one of them out.")
    if "problem" in own:
        if others := present & {"op", "reference", "examples", "params", "shapes", "sizes"}:
            raise UsageError(f"A problem file says all that --{min(others)} would. Leave that out.")
        if "subject" not in present:
            raise UsageError("--problem needs --subject: the file that defines ModelNew, or a folder of such files.")
        return
    if own and ":" not in (values.subject or ""):
        raise UsageError(f"--{min(own)} needs your kernel, as --subject my.module:fn or --subject file.py:fn.")
    if "reference" in own and ("examples" not in own or "op" in present):
        raise UsageError(
            "--reference takes the place of --op, and needs --examples: a function that returns arguments."
        )
    for name in own:
        if ":" not in str(values[name].value):
            raise UsageError(f"Cannot read --{name} {values[name].value!r}. Give it as my.module:fn or file.py:fn.")


def read(argv: Sequence[str]) -> flags.FlagValues:
    values = _flags()
    try:
        rest = values(["refops", *argv])[1:]
    except flags.Error as error:
        raise UsageError(f"{error}\n--help lists the flags.") from None
    if values.merge:  # the shell expands `--merge *.json` into several words
        values["merge"].value, rest = [*values.merge, *rest], []
    if rest:
        raise UsageError(f"Unexpected argument {rest[0]!r}. Name ops as --op relu,softmax; --help lists the flags.")
    return values


def checked(values: flags.FlagValues) -> Options:
    modes = [name for name in ("merge", "export", "judge", "sweep") if values[name].present]
    if len(modes) > 1 or bool(values.outputs) != (values.judge is not None):
        raise UsageError("Give only one of --merge, --export, --judge and --sweep. --judge and --outputs go together.")
    _require_a_whole_request(values)
    kernel, framework = _subject(values)
    if values.configs is not None and (modes or kernel is None):
        raise UsageError("--configs is for a run of your own kernel, without --merge, --export, --judge or --sweep.")
    usual_order = 2 if values.thorough else 1
    return Options(
        flags=values,
        ops=_ops(values, kernel),
        kernel=kernel,
        framework=framework,
        devices=tuple(dict.fromkeys(map(parse_device, read_words(values.device, "device")))),
        dtypes=list(dict.fromkeys(map(parse_dtype, read_words(values.dtype, "dtype")))),
        params=None if values.params is None else read_params(values.params),
        shapes=None if values.shapes is None else read_shapes(values.shapes),
        only=parse_cases(read_words(values.case, "case")),
        skip=parse_cases(read_words(values.skip, "skip"), extra=["extreme"]),
        order=checked_order(usual_order if values.order is None else values.order),
        precision=parse_precision(values.precision),
        seed=checked_seed(values.seed),
        effort=parse_effort(values.effort or Effort.DEFAULT),
        deadline=deadline_after(values.budget),
        shard=read_shard(values.shard or "1/1"),
        writes=read_writes(values.writes),
        sizes=None if values.sizes is None else read_sizes(values.sizes),
        configs=None if values.configs is None else parse_configs(read_configs(values.configs)),
    )
