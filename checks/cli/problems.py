"""`--problem`: solutions to problem files in KernelBench's format.

A problem defines `Model`, `get_inputs()` and `get_init_inputs()`. A solution defines `ModelNew`.
"""

import contextlib
import dataclasses
import functools
import operator
import pathlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.cases.arrays import PARAMETERS
from checks.core.case import EXAMPLE, PLAIN
from checks.core.errors import TooLarge, UsageError, describe, is_out_of_memory
from checks.core.result import REFUSED, TOO_LARGE, UNJUDGED, Observation, Result, Topic
from checks.core.spec import Shapes
from checks.core.words import Effort, Kind, Quantity, Verdict
from checks.frameworks import registry
from checks.frameworks.backend import HOST
from checks.frameworks.jax.devices import start_jax_frugally
from checks.frameworks.matching import ParametersDiffer
from checks.judge.backends import backend_for
from checks.kernels.binding import Given
from checks.kernels.job import Job
from checks.kernels.loading import module_at
from checks.kernels.request import Request
from checks.kernels.session import DeviceLost, Site, Work
from checks.kernels.store import Store, usual_limit
from checks.report.report import is_a_check

USUAL_LIMIT = 600.0  # seconds for one problem, with the compilation of its solution
# Its inputs are always contiguous and its labels all count, and nobody calls it in these ways.
_NOT_DUE = ("strided", "broadcast", "offset", "frozen", "twice", "alone", "ignored")
# At a size that only a device can judge, each case takes seconds. These are the ones that shortcuts fail.
_AT_A_LARGE_SIZE = (PLAIN, "large.30", "nan.last", "parameters", "refilled", "streams")
_OTHER_BATCH = 3
FORWARD_ONLY = "The solution has no backward pass of its own, so only its value was checked."
_SOME_GRADIENTS = "The solution has no backward pass of its own, and gives no gradient for {}. The others were checked."
_NO_DROPOUT = "Not checked: dropout, which has no one true result. Model and solution ran in eval mode."
_OWN_PARAMETERS = "The solution's parameters are not the model's, so each kept its own, made from one seed."


def pairs(problem: str, subject: str) -> list[tuple[pathlib.Path, pathlib.Path | None]]:
    """Each problem with each of its solutions, or with None."""
    problems, solutions = _files(problem, "--problem"), _files(subject, "--subject")
    if not pathlib.Path(problem).is_dir():
        return [
            (problems[0], one) for one in solutions if one.resolve() != problems[0].resolve() or len(solutions) == 1
        ]
    found: list[tuple[pathlib.Path, pathlib.Path | None]] = []
    for solution in solutions:
        found.append((_problem_of(solution, problems, problem), solution))
    if pathlib.Path(subject).is_dir():
        solved = {own for own, _ in found}
        found += [(one, None) for one in problems if one not in solved]
    return found


def _files(given: str, flag: str) -> list[pathlib.Path]:
    path = pathlib.Path(given).expanduser()
    if path.is_dir():
        found = sorted(one for one in path.rglob("*.py") if not one.name.startswith(("_", ".")))
    else:
        found = [path] if path.is_file() and path.suffix == ".py" else []
    if not found:
        raise UsageError(
            f"There is no Python file at {given}. With --problem, {flag} is a .py file or a folder of them."
        )
    return found


def _number(path: pathlib.Path) -> str | None:
    """Of `23_Softmax.py`, or of KernelBench's `level_1_problem_23_sample_0_kernel.py`."""
    match = re.search(r"problem_(\d+)", path.stem) or re.match(r"(\d+)(_|$)", path.stem)
    return match[1] if match else None


def _problem_of(solution: pathlib.Path, problems: Sequence[pathlib.Path], folder: str) -> pathlib.Path:
    """The one of the same name, or else of the same number. Among several, the folder or the level decides."""
    alike = [one for one in problems if one.name == solution.name]
    alike = alike or [one for one in problems if _number(one) and _number(one) == _number(solution)]
    if len(alike) > 1:
        level = re.search(r"level_?(\d+)", solution.stem)
        alike = [one for one in alike if one.parent.name in (solution.parent.name, level and f"level{level[1]}")]
    if len(alike) != 1:
        raise UsageError(
            f"No one problem in {folder} belongs to {solution}. Give a solution its problem's name or number, "
            "or take it out of the folder."
        )
    return alike[0]


@dataclasses.dataclass(frozen=True)
class Solution(Work):
    """`job` has the command's settings. In a folder, a file that cannot be used is a finding, and the run goes on."""

    job: Job
    problem: pathlib.Path
    solution: pathlib.Path | None
    dtypes: tuple[str, ...]
    limit: float = USUAL_LIMIT
    is_one_of_many: bool = False
    sharers: int = 0  # the workers that may each keep a problem prepared. None does if this is its only solution.
    most_crashes = 1
    is_alone = True

    @property
    def topic(self) -> Topic:
        return Topic(self.problem.stem, str(self.solution or "no solution"), next(iter(self.dtypes), ""))

    @property
    def family(self) -> object:
        return self.problem

    def lost(self, seen: Observation) -> Result:
        return self.topic.result("", Quantity.VALUE, self.job.devices[0], seen)

    def results(self, site: Site) -> Iterator[Result]:
        has_a_verdict, is_crowded = False, False
        try:
            with np.errstate(all="ignore"), self._watched(site):
                for result in self._all_stages(site):
                    has_a_verdict |= is_a_check(result) and result.quantity == Quantity.VALUE
                    is_crowded |= result.symptom == TOO_LARGE and result.quantity == Quantity.VALUE
                    yield result
        except UsageError as error:
            if not self.is_one_of_many:
                raise
            symptom = TOO_LARGE if is_out_of_memory(error) or isinstance(error, TooLarge) else ""
            yield self.lost(Observation(Verdict.ERROR, Kind.MISSING, str(error), symptom=symptom))
            return
        if is_crowded or not has_a_verdict:
            yield self.lost(
                Observation(Verdict.ERROR, Kind.MISSING, "Its value could not be judged on every input, as said below.")
            )

    @contextlib.contextmanager
    def _watched(self, site: Site) -> Iterator[None]:
        """A solution that changes PyTorch is the last of its worker, and so is one that brings modules or ops."""
        builder = registry.part_of("torch", "problems")
        self._of_the_problem()  # what the problem itself changes holds for all its solutions
        before, modules, ops = builder.state_of_pytorch(), set(sys.modules), builder.registered_ops()
        try:
            yield
        finally:
            folder = self.solution.resolve().parent if self.solution else None
            files = [getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - modules]
            has_neighbours = sum(folder in pathlib.Path(file).parents for file in files if isinstance(file, str)) > 1
            site.is_spent |= has_neighbours or builder.registered_ops() != ops or builder.state_of_pytorch() != before

    def _of_the_problem(self) -> list[Any]:
        if self.solution is None:
            raise UsageError(
                f"{self.problem} has no solution in the folder. Add one, or name only the solved problems."
            )
        return _defined(self.problem, "problem", "Model", "get_init_inputs", "get_inputs")

    def _all_stages(self, site: Site) -> Iterator[Result]:
        """Another shape comes last, since it may crash the solution."""
        store = _store_for(self.problem, self.job.devices[0], self.sharers)
        store.drop_if_damaged()
        jobs = self._jobs(store)
        model, builder = jobs[0].reference, registry.part_of("torch", "problems")
        are_shared = bool(jobs[0].binding and jobs[0].binding.call.slots)
        is_asked_for = not self.job.only or {EXAMPLE, PARAMETERS} & set(self.job.only)
        if is_asked_for and (builder.running_statistics(model) or (builder.parameters(model) and not are_shared)):
            for job in self._jobs(store, is_moved=True):
                for result in site.run(dataclasses.replace(job, only=(EXAMPLE,), skip=(), order=0)):
                    if result.case == EXAMPLE:
                        yield dataclasses.replace(result, case=PARAMETERS)
        for job in jobs:
            yield from self._in_stages(job, site)

    def _jobs(self, store: Store, is_moved: bool = False) -> list[Job]:
        """With `is_moved`, parameters and running statistics no longer have the values that they start with."""
        model, settings, make = self._of_the_problem()
        assert self.solution
        (solution,) = _defined(self.solution, "solution", "ModelNew")
        builder, where = registry.part_of("torch", "problems"), (self.job.devices[0], self.job.seed)
        build = functools.partial(_built, self.problem, builder.model, model, settings, *where)
        reference = build() if is_moved else store.get("model", build)
        kernel = _built(self.solution, builder.model, solution, settings, *where)
        if is_moved:
            builder.move_from_the_start(reference, kernel)
        given = store.get("inputs", lambda: Given(args=_built(self.problem, builder.inputs, make, *where)))
        opening = ["python", "-m", "checks.run", "--problem", str(self.problem), "--subject", str(self.solution)]
        job = dataclasses.replace(
            self.job, kernel=kernel, reference=reference, is_a_solution=True, title=self.topic, opening=opening
        )
        if builder.drops_out(reference):
            for model in (reference, kernel):
                _built(self.solution, operator.methodcaller("eval"), model)
            job = dataclasses.replace(job, remarks=(_NO_DROPOUT,))
        try:
            return Request(job, given, self.dtypes, store.part(is_moved)).jobs()
        except ParametersDiffer:
            job = dataclasses.replace(job, remarks=(*job.remarks, _OWN_PARAMETERS))
            given = dataclasses.replace(given, shares_parameters=False)
            return Request(job, given, self.dtypes, store.part(is_moved)).jobs()

    def _in_stages(self, free: Job, site: Site) -> Iterator[Result]:
        """The problem's own inputs, generated ones of the same shapes, and another shape."""
        stored = free.binding.call.slots if free.binding else {}
        shapes = tuple(x.shape for x in free.examples[: len(free.examples) - len(stored)])
        job = dataclasses.replace(free, shapes=list(shapes), skip=(*free.skip, *_NOT_DUE))
        job = _with_its_own_gradients(job) if job.order else job
        for result in site.run(dataclasses.replace(job, only=(EXAMPLE,), skip=())):
            if result.symptom != UNJUDGED or job.only:  # the next stage may still judge it
                yield result
        device = job.devices[0]
        is_large = backend_for(job.truth, job.examples, device, job.is_judged_on_a_gpu(device)) is not HOST
        generated = dataclasses.replace(job, skip=(*job.skip, EXAMPLE))
        if is_large and not job.only and job.effort is not Effort.THOROUGH:
            skip = (*generated.skip, "random.rising")
            generated = dataclasses.replace(job, only=_AT_A_LARGE_SIZE, skip=skip, only_plain_gradients=True)
        yield from site.run(generated)
        if not job.only and (other := _other_shapes(job)):
            yield from self._at_another_shape(job, other[: len(shapes)], site)

    def _at_another_shape(self, job: Job, shapes: Shapes, site: Site) -> Iterator[Result]:
        """Nothing is due there, so a fault only says what the solution is written for."""
        listed = ", ".join(map(str, shapes))
        message = f"The solution is written for one shape: it fails at {listed}. Only the problem's shape was checked."
        remark = job.topic.result("", Quantity.VALUE, job.devices[0], Observation.remark(message))
        trial = dataclasses.replace(
            job, shapes=list(shapes), only=(PLAIN,), skip=("random.rising",), order=0, remarks=()
        )
        found = []
        with contextlib.suppress(DeviceLost):  # its worker ends here anyway
            for result in site.run(trial, if_lost=remark):
                found.append(result)
        if any(result._is_fault or result.symptom == REFUSED for result in found):
            yield remark
        else:
            yield from (dataclasses.replace(r, case=f"{r.case}.shape1") for r in found if r.verdict == Verdict.PASS)


@functools.lru_cache(maxsize=1)
def _store_for(problem: pathlib.Path, device: str, sharers: int) -> Store:
    """A worker keeps its problem prepared for the next solution."""
    start_jax_frugally()
    return Store(usual_limit(device) / sharers if sharers else 0)


def _defined(path: pathlib.Path, what: str, *names: str) -> list[Any]:
    module = module_at(str(path), f"It should be a {what} that defines {', '.join(names)}.")
    if missing := [name for name in names if not callable(getattr(module, name, None))]:
        raise UsageError(f"{path} defines no {' and no '.join(missing)}, as a {what} must.")
    return [getattr(module, name) for name in names]


def _built(path: pathlib.Path, make: Any, *args: Any) -> Any:
    try:
        return make(*args)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} raises before it can be called: {describe(error)}") from error


def _with_its_own_gradients(job: Job) -> Job:
    """A solution with no rule written by hand need not have a gradient. But one that it has must be right."""
    with job.function(job.devices[0]) as function:
        try:
            given = function.gradients_given(list(map(function.adopt, job.examples)))
        except Exception as error:  # it cannot even be called with gradients wanted
            if is_out_of_memory(error):  # which says nothing of them, so they stay due
                return job
            given = {}
    if not any(given.values()):
        return dataclasses.replace(job, order=0, remarks=(*job.remarks, FORWARD_ONLY))
    lacking = tuple(position for position, is_given in given.items() if not is_given)
    if not lacking:
        return job
    remark = _SOME_GRADIENTS.format(", ".join(job.call.names[i] for i in lacking))
    return dataclasses.replace(job, without_gradient=lacking, remarks=(*job.remarks, remark))


def _other_shapes(job: Job) -> Shapes | None:
    spec = job.suite.spec
    for name in (*spec.batch, *spec.along, *spec.others):
        shapes = spec.shapes({name: _OTHER_BATCH + (spec.sizes[name] == _OTHER_BATCH)})
        if shapes != spec.shapes() and job.suite.accepts(shapes):
            return shapes
    return None
