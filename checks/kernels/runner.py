"""Runs one job: its cases in turn, the examples first. One that fails in several ways at once is taken apart."""

import contextlib
import dataclasses
import gc
import itertools
import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from checks.cases.plan import Entry
from checks.core.arguments import ALL_CONFIGS
from checks.core.case import EXAMPLE, LAST_ROWS, PLAIN, Case, families_of
from checks.core.errors import OutsideDomain, Unsupported, UsageError, first_line, loses_the_device
from checks.core.result import FATAL, OUTSIDE, OVERRUN, REFUSED, TOO_LARGE, Observation, Result, between
from checks.core.spec import Shapes
from checks.core.words import Effort, Kind, Mode, Quantity, Reach, Verdict
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.function import Function
from checks.frameworks.jax.backend import Device
from checks.judge.judgement import AS_THE_REFERENCE
from checks.kernels.advice import Adviser
from checks.kernels.checker import Checker
from checks.kernels.explain import MOST_TURNS
from checks.kernels.job import Job
from checks.kernels.owed import Owed
from checks.kernels.placement import backend_of, has_rows_to_judge, is_short_of_memory, rehearse, why_not_giant
from checks.kernels.reproduce import reported, with_configs
from checks.kernels.subject import Announce
from checks.kernels.tuning import Tuning, Turn, each_configuration
from checks.report.findings import OF_THE_NUMBERS, is_alike, is_news
from checks.report.report import is_a_check

Progress = Callable[[int, int, str], None]  # gets the cases done, their total and the name of the next
# Elements, about a GiB. A kernel may leave the arrays of the case before in cycles, to lie beside these.
_WORTH_A_COLLECTION = 2**28
_RAGGED = "ragged.all"
_FRAMES_SHOWN = 3  # of an error in refops itself


class Runner:
    def __init__(
        self, job: Job, announce: Announce = lambda *where: None, progress: Progress = lambda *at: None
    ) -> None:
        self.job, self.suite, self._progress = job, job.suite, progress
        self.checker, self._announce = Checker(job, announce), announce
        self._successor: Runner | None = None  # it runs the other cases, if the plain one needs a contract
        self._device = job.devices[0]
        self._faults: list[Result] = []  # so far
        self._tuning = Tuning(job)
        self._turns: dict[str, Turn] = {}  # the usual one of each case, by its name
        self._done: Sequence[str] = ()

    @property
    def has_lost_a_device(self) -> bool:
        return self.checker.has_lost_a_device or (self._successor is not None and self._successor.has_lost_a_device)

    def results(self, done: Sequence[str] = ()) -> Iterator[Result]:
        """`done` names cases that have been run already. It ends early if the kernel kills its device."""
        job, checker, self._done = self.job, self.checker, done
        with contextlib.ExitStack() as stack:
            try:
                checker.start(stack)
            except Unsupported as error:
                yield self._row(Observation.unsupported(f"{error}."))
                return
            for subject in checker.subjects.values():
                subject.tuning = self._tuning
            self._adviser = Adviser(checker.subjects[self._device])
            waiting = (entry for entry in self.suite.planned(job.only, job.skip) if entry.name not in done)
            first = next(waiting, None)
            if first is None:
                return
            checker.owed = None if done else Owed(job, job.devices)  # after a crash, the run has its finding already
            if first.name == EXAMPLE:  # before the other shapes are even chosen
                self._rehearse([first])
                yield from self._checked(first)
                yield from self._with_each_configuration(first)
            rest = list(waiting if first.name == EXAMPLE else itertools.chain([first], waiting))
            yield from self._each(rest, stack, has_a_verdict=first.name == EXAMPLE or bool(done))
            yield from (self._row(Observation.remark(remark)) for remark in self._adviser.remarks())
            if self.has_lost_a_device:
                return
        yield from map(self._row, checker.remarks())
        yield from checker.left_unjudged()
        if self._successor:
            yield from self._successor.results([*done, EXAMPLE])
        if not done and not self.has_lost_a_device:  # after a crash, its counts would be those of the last worker
            yield from map(self._row, self._tuning.scope())

    def _row(self, seen: Observation, case: str = "") -> Result:
        return reported(self.job, case, Quantity.VALUE, self._device, seen)

    def _each(self, entries: Sequence[Entry], stack: contextlib.ExitStack, has_a_verdict: bool) -> Iterator[Result]:
        spared = 0
        for number, entry in enumerate(entries):
            if self.has_lost_a_device:
                return
            if (number or has_a_verdict) and time.time() > self.job.deadline:
                left = len(entries) - number
                yield self._row(Observation.remark(f"Not checked: {left} further cases, since the budget was spent."))
                return
            if not number:
                yield from self._prepare_for(entries, stack)
            spared += self._is_pointless(entry, Quantity.VALUE) or self._is_pointless(entry, Quantity.GRAD)
            if self._is_pointless(entry, Quantity.VALUE):
                continue
            self._progress(number + has_a_verdict, len(entries) + has_a_verdict, entry.name)
            is_large = max(map(math.prod, entry.shapes)) > _WORTH_A_COLLECTION
            if number and is_large and is_short_of_memory(self.job, entry.shapes, self._function):
                gc.collect()
            yield from self._checked(entry)
            self._adviser.look_for_a_contract()
            yield from self._with_each_configuration(entry)
            if entry.name == PLAIN and self._hands_over():
                return
        if spared:
            yield self._row(Observation.remark(f"Not checked in full: {spared} cases, which these faults would spoil."))

    def _hands_over(self) -> bool:
        """Noise in some argument, or a low precision, would spoil all cases as it has the plain one.

        So the others get the contract that mends it.
        """
        is_spoilt = (
            any(r.case == PLAIN and r.kind in OF_THE_NUMBERS for r in self._faults)
            and not self.job.only
            and not self.has_lost_a_device
        )
        if is_spoilt and (job := self._adviser.with_the_precision_declared() or self._adviser.with_the_line_pasted()):
            self._successor = Runner(job, self._announce, self._progress)
            self._successor._tuning = self._tuning
        return self._successor is not None

    def _is_pointless(self, entry: Entry, quantity: Quantity) -> bool:
        """Whether it could only show again a fault that has been seen. Judging a failure takes long."""
        job = self.job
        if job.only or job.effort is Effort.THOROUGH or job.kernel is None or "empty" in families_of(entry.name):
            return False
        writes = any(r.case == EXAMPLE and r.kind == Kind.OVERWRITTEN for r in self._faults)
        if writes and "broadcast" in families_of(entry.name):  # it has no room for what the kernel writes
            return True
        wrong = [r for r in self._faults if r.quantity == quantity and r.kind in OF_THE_NUMBERS]
        if "huge" in families_of(entry.name) and any(r.sizes == self._sizes_of(entry) for r in wrong):
            return True
        if self._is_a_slow_tile(entry) and any(r.case == _RAGGED for r in wrong):
            return True
        return any(r.case == PLAIN for r in wrong) and (entry.is_minor or quantity in self.checker.far_off)

    def _is_a_slow_tile(self, entry: Entry) -> bool:
        if self.job.truth.is_traced or not families_of(entry.name) & {"tiled", "powers"}:
            return False
        cost = self.suite.cost(entry.shapes)
        return cost is not None and cost.turns > MOST_TURNS

    def _prepare_for(self, entries: Sequence[Entry], stack: contextlib.ExitStack) -> Iterator[Result]:
        if any(self._backend_for(entry) is HOST for entry in entries):
            with self._tuning.aside(self.suite.plan.bases[0]), self._tuning.taken_over():
                gap = self.checker.invite_the_cpu(stack)
            if gap:
                yield reported(self.job, "", Quantity.VALUE, between("cpu", self._device), gap)
        self._rehearse(entries)

    def _rehearse(self, entries: Sequence[Entry]) -> None:
        """Begins to compile the judge's programs for each large shape, in other threads."""
        firsts: dict[Shapes, Entry] = {}
        for entry in entries:
            if "giant" not in families_of(entry.name) or self._has_last_rows(entry):
                firsts.setdefault(entry.shapes, entry)
        for entry in firsts.values():
            backend = self._backend_for(entry)
            with contextlib.suppress(OutsideDomain):
                if isinstance(backend, Device) and (case := self.suite.case(entry)):
                    rehearse(self.job, case, backend, self.checker.rounded_once)

    def _has_last_rows(self, entry: Entry) -> bool:
        """Whether it is the giant case of a default run, and will be judged."""
        if entry.name != LAST_ROWS or why_not_giant(self.job, entry.shapes, self._function):
            return False
        return has_rows_to_judge(self.job, self.suite.abstract(entry.shapes))

    @property
    def _function(self) -> Function:
        return self.checker.subjects[self._device].function

    def _sizes_of(self, entry: Entry) -> dict[str, int]:
        return self.suite.spec.sizes_or_axes(self.job.call.names, self.suite.abstract(entry.shapes))

    def _backend_for(self, entry: Entry) -> Backend:
        return backend_of(self.job, Case(entry.name, tuple(self.suite.abstract(entry.shapes))), self._device)

    def _checked(self, entry: Entry) -> Iterator[Result]:
        """What one of its parts shows by itself is told of that part alone."""
        if not entry.parts:
            yield from self._whole(entry, explains=True)
            return
        found = list(self._whole(entry, explains=False))
        if self.has_lost_a_device or not any(self._calls_for_its_parts(entry, result) for result in found):
            yield from found
            return
        faults: list[Result] = []

        def is_told(result: Result) -> bool:
            return result._is_fault and any(is_alike(result, fault) for fault in faults)

        is_about_a_size = entry.parts[0].shapes != entry.shapes
        for part in self.suite.without(entry.parts, self.job.skip):
            if self.has_lost_a_device or (is_about_a_size and faults and all(is_told(r) for r in found if r._is_fault)):
                break
            for result in self._checked(part):
                faults += [result] if result._is_fault else []
                yield result
        is_unexplained = any(r.kind in OF_THE_NUMBERS and r._is_fault and not is_told(r) for r in found)
        if is_unexplained and not is_about_a_size and not self.has_lost_a_device:
            again = list(self._whole(entry, explains=True))
            found = again if any(result._is_fault for result in again) else found  # a race need not show twice
        yield from itertools.filterfalse(is_told, found)

    def _calls_for_its_parts(self, entry: Entry, result: Result) -> bool:
        """It has a fault that no simpler case has shown, or it has left one of its ways unjudged."""
        is_about_a_size = entry.parts[0].shapes != entry.shapes
        if result._is_fault:
            simpler = [r for r in self._faults if r.case == PLAIN or (is_about_a_size and r.reach == Reach.ORDINARY)]
            simpler = [r for r in simpler if r.case != result.case]
            return is_news(result, simpler)
        is_blunt = result.kind in (Kind.SWAMPED, Kind.RAISED) or AS_THE_REFERENCE in result.allowances
        return result.symptom in (REFUSED, OUTSIDE, TOO_LARGE) or (is_blunt and not is_about_a_size)

    def _whole(self, entry: Entry, explains: bool) -> Iterator[Result]:
        turn = self._turns[entry.name] = Turn()
        for result in self._in_its_turn(entry, turn, explains):
            self._adviser.note(result)
            if result._is_fault:
                self._faults.append(result)
            yield result

    def _in_its_turn(self, entry: Entry, turn: Turn, explains: bool) -> Iterator[Result]:
        self._tuning.turn = turn
        for result in self._whatever_happens(entry, explains):
            if result.case:
                result = with_configs(self.job, result, result.configs or turn.launched)
            if is_a_check(result):
                self._tuning.note_judged(result.configs)
            yield self._with_its_scope(entry, result)

    def _with_each_configuration(self, entry: Entry) -> Iterator[Result]:
        """The examples and the ragged shape get them, as does the first case that launches a tuned kernel."""
        job, usual, varied = self.job, self._turns[entry.name], self._tuning.varied
        if job.configs != ALL_CONFIGS:
            return
        names = [name for name in usual.launched if name not in varied or entry.name == _RAGGED or job.only]
        varied.update(names)

        def check(turn: Turn) -> Iterator[Result]:
            # What a worker has announced is `done` for the next one, which so learns what configuration killed it.
            marks = [f"{turn.varied} with {turn.forced[turn.varied]} {word} " for word in ("begins", "ends")]
            begun, ended = (sum(name.startswith(mark) for name in self._done) for mark in marks)
            if begun > ended or self.has_lost_a_device or time.time() > job.deadline:
                return
            self._announce(marks[0] + entry.name, Quantity.VALUE, self._device)
            yield from self._in_its_turn(entry, turn, explains=True)
            if not self.has_lost_a_device:
                self._announce(marks[1] + entry.name, Quantity.VALUE, self._device)

        yield from each_configuration(usual, [r for r in self._faults if r.case == entry.name], names, check)

    def _with_its_scope(self, entry: Entry, result: Result) -> Result:
        """For a user's own kernel: what the case has left as it is in the examples, and what the user has skipped."""
        job, given = self.job, self.suite.spec.sizes
        if job.kernel is None or job.is_a_solution or not result.case:
            return result
        varied = set() if entry.recipe == EXAMPLE else self.suite.maker.varied_by(entry.recipe)
        arguments = [name for i, name in enumerate(job.call.names) if i not in varied]
        dimensions = [name for name, size in result.sizes.items() if size == given.get(name)]
        return dataclasses.replace(
            result, fixed=(*arguments, *dimensions), skipped=job.skip if result._is_fault else ()
        )

    def _whatever_happens(self, entry: Entry, explains: bool) -> Iterator[Result]:
        """An error in refops itself costs this case alone."""
        subject = self.checker.subjects[self._device]
        if self.checker.owed:
            self.checker.owed.cases.add(entry.name)
        try:
            if entry.name == LAST_ROWS and (reason := why_not_giant(self.job, entry.shapes, subject.function)):
                yield self._row(Observation.remark(f"Not checked: more than 2^31 elements. {reason}"))
                return
            fitted = subject.fitter.fitted(entry) if self.job.kernel is not None else entry
            if complaint := subject.fitter.complaints.pop(entry.shapes, None):
                yield self._row(complaint, entry.name)
            if subject.fatal:  # it came of trying the shape
                yield self._row(subject.fatal[1].but(sizes=self._sizes_of(entry)), entry.name)
            elif case := self.suite.case(fitted):
                turn = self._tuning.turn
                turn.shapes, is_spared = fitted.shapes, not turn.varied and self._is_pointless(entry, Quantity.GRAD)
                yield from self.checker.check(case, explains, not is_spared)
        except OutsideDomain as error:
            seen = Observation.unsupported(str(error)).but(symptom=OUTSIDE)
            if self.checker.owed:
                self.checker.owed.note_observation(Quantity.VALUE, self._device, seen)
            yield self._row(seen, entry.name)
        except UsageError:
            raise
        except Exception as error:
            message = f"refops itself failed:\n{traceback.format_exc(-_FRAMES_SHOWN)}"
            seen = Observation(Verdict.ERROR, Kind.INTERNAL, message, symptom=type(error).__name__)
            if loses_the_device(error):
                if any(r.kind == Kind.OVERWRITTEN and r.symptom in (OVERRUN, Mode.POISONED) for r in self._faults):
                    message = f"The device died, after the kernel had written outside its arrays: {first_line(error)}"
                    seen = Observation(Verdict.ERROR, Kind.CRASHED, message, symptom=FATAL)
                subject.fatal = Quantity.VALUE, seen.but(symptom=FATAL)
            yield self._row(seen, entry.name)
