"""Which configuration each tuned Triton kernel gets in each case, and what a run has to say about that."""

import collections
import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from checks.core.arguments import ALL_CONFIGS
from checks.core.devices import is_gpu
from checks.core.errors import UsageError, first_line
from checks.core.result import FATAL, UNJUDGED, WHILE_TUNING, Observation, Result
from checks.core.spec import Shapes
from checks.core.words import Quantity
from checks.frameworks import autotuner
from checks.frameworks.autotuner import Launch, label_of
from checks.kernels.job import Job
from checks.report.findings import is_as_bad

# Configurations that a run lets its tuners time, at about half a second each with their compiling. The ten kernels of
# one call of a library may list hundreds, which would take longer than all the checks.
MOST_TIMED = 24
_NO_TUNER = (
    'Not judged: `configs` is "all", but the kernel launched nothing through Triton\'s tuner. '
    "What torch.compile or Helion tunes is out of its reach. Leave the option out."
)
AnnounceConfigs = Callable[[Mapping[str, str]], None]  # gets the configurations, by kernel


class _TooManyToTime(Exception):
    """It stops a tuner before its first timing."""


@dataclasses.dataclass
class Turn:
    """The launches of one case. Each tuned kernel keeps one configuration through all of them, shrunk ones too.

    Kernels go by their names, and configurations by their labels.
    """

    shapes: Shapes = ()
    forced: Mapping[str, str] = dataclasses.field(default_factory=dict)
    varied: str = ""  # the kernel whose configurations are being tried one after another
    launched: dict[str, str] = dataclasses.field(default_factory=dict)
    allowed: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by the author, at its first launch
    has_timed: bool = False


class Tuning:
    """The choices of one run. Only the examples' shape gets the tuner's own, so nothing is timed at any other."""

    def __init__(self, job: Job) -> None:
        self.turn = Turn()
        self.varied: set[str] = set()  # the kernels that have had each of their configurations in some case
        self._runs_all, self._seed = job.configs == ALL_CONFIGS, job.seed
        self._pins: Mapping[str, str] = job.configs if isinstance(job.configs, Mapping) else {}
        self._examples = tuple(x.shape for x in job.examples) or None
        self._names: dict[Any, str] = {}  # by the code of each kernel
        self._usual: dict[Shapes, dict[str, str]] = collections.defaultdict(dict)
        self._compiled: set[tuple[Shapes, str]] = set()  # with all their configurations
        self._listed: dict[str, set[str]] = collections.defaultdict(set)
        self._allowed: dict[str, set[str]] = collections.defaultdict(set)  # at some shape
        self._judged: dict[str, set[str]] = collections.defaultdict(set)
        self._unfit: dict[str, dict[str, str]] = collections.defaultdict(dict)  # at some shape, with the reason
        self._timed: dict[str, int] = {}  # how many configurations each kernel's tuner has had to choose from
        self._untimed: dict[str, None] = {}  # the kernels that had too many
        self._announce: AnnounceConfigs | None = None  # it is set while the tuners are taken over
        if job.kernel is not None and job.framework == "torch" and any(map(is_gpu, job.devices)):
            autotuner.load_triton()

    @contextlib.contextmanager
    def taken_over(self, announce: AnnounceConfigs = lambda configs: None) -> Iterator[None]:
        """For a call of the kernel. Each configuration is announced before its first launch, and before its timing.

        So a crash or a hang can name it, and tuning counts as no hang.
        """
        if self._announce:
            yield
            return
        self._announce = announce
        try:
            with autotuner.taken_over(self._launch):
                yield
        finally:
            self._announce = None

    @contextlib.contextmanager
    def aside(self, shapes: Shapes) -> Iterator[Turn]:
        """For a look at another case, which gets the usual configurations of its own shapes."""
        at_hand, self.turn = self.turn, Turn(shapes)
        try:
            yield self.turn
        finally:
            self.turn = at_hand

    def _name_of(self, launch: Launch) -> str:
        """A second kernel of the same name gets a number."""
        code, name = launch.function.__code__, launch.function.__name__
        if code not in self._names:
            count = sum(own.partition("#")[0] == name for own in self._names.values())
            self._names[code] = f"{name}#{count + 1}" if count else name
        return self._names[code]

    def _launch(self, launch: Launch) -> Any:
        turn, name, allowed = self.turn, self._name_of(launch), launch.allowed()
        if name not in turn.allowed:
            turn.allowed[name] = list(allowed)
            self._listed[name].update(launch.configs, allowed)
            self._allowed[name].update(allowed)
        if turn.shapes == self._examples and name not in self._usual[turn.shapes] and name not in self._pins:
            with contextlib.suppress(_TooManyToTime):
                return self._as_tuned(launch, name, allowed)
        if name == turn.varied:  # the hook of one configuration could hide the fault of another
            self._compile_once(launch, name, [config for config in allowed.values() if not config.pre_hook])
        *others, last = self._in_order(launch, name, list(allowed))
        for label in others:
            try:
                return self._with_config(launch, name, allowed[label])
            except Exception as error:
                if not autotuner.does_not_fit(error):
                    raise
        return self._with_config(launch, name, allowed[last])

    def _in_order(self, launch: Launch, name: str, labels: Sequence[str]) -> list[str]:
        """The first that fits is taken.

        Where a shape begins in the list depends on its sizes alone. So a case that is rerun by itself gets the same
        configuration, and so do shapes that share their tuning and their compilation.
        """
        turn, start = self.turn, zlib.crc32(repr((self._seed, name, launch.sizes)).encode()) % len(labels)
        in_turn = [*labels[start:], *labels[:start]]
        kept = [own.get(name) for own in (turn.launched, turn.forced, self._usual[turn.shapes])]
        pinned = self._pinned(name, in_turn)
        if name in self._pins and not launch.tuner.early_config_prune and not self._pinned(name, launch.configs):
            raise UsageError(f"{name} has no configuration with {self._pins[name]}. Its first is {labels[0]}.")
        return list(dict.fromkeys([*(label for label in kept if label and label in labels), *pinned, *in_turn]))

    def _pinned(self, name: str, labels: Collection[str]) -> list[str]:
        """Those that have all the settings which the user has named."""
        return [label for label in labels if name in self._pins and _settings(self._pins[name]) <= _settings(label)]

    def _announce_with(self, name: str, config: Any) -> None:
        if self._announce:
            self._announce({**self.turn.launched, name: label_of(config)})

    def _with_config(self, launch: Launch, name: str, config: Any) -> Any:
        if name not in self.turn.launched:
            self._announce_with(name, config)
        try:
            result = launch.with_config(config)
        except Exception as error:
            if autotuner.does_not_fit(error):
                self._unfit[name].setdefault(label_of(config), first_line(error))
            else:
                self._keep(name, label_of(config))
            raise
        self._keep(name, label_of(config))
        return result

    def _as_tuned(self, launch: Launch, name: str, allowed: Mapping[str, Any]) -> Any:
        latest: list[Any] = []  # the configuration that was launched last, which is the guilty one if that raises

        def before_timing(config: Any) -> None:
            if name not in self._timed and sum(self._timed.values()) + len(allowed) > MOST_TIMED and not self._runs_all:
                self._untimed[name] = None
                raise _TooManyToTime
            latest[:], self._timed[name], self.turn.has_timed = [config], len(allowed), True
            self._compile_once(launch, name, list(allowed.values()))
            self._announce_with(name, config)

        try:
            result = launch.as_tuned(before_timing)
            latest[:] = [launch.tuner.best_config]
            return result
        finally:
            if latest and label_of(latest[0]) in allowed:  # a subclass may bring its own, which cannot be pinned
                self._keep(name, label_of(latest[0]))

    def _compile_once(self, launch: Launch, name: str, configs: Sequence[Any]) -> None:
        if (self.turn.shapes, name) not in self._compiled:
            self._compiled.add((self.turn.shapes, name))
            launch.compile_ahead(configs)

    def _keep(self, name: str, label: str) -> None:
        self.turn.launched.setdefault(name, label)
        if name not in self.turn.forced:
            self._usual[self.turn.shapes].setdefault(name, label)

    def note_judged(self, configs: Mapping[str, str]) -> None:
        for name, label in configs.items():
            self._judged[name].add(label)

    def scope(self) -> Iterator[Observation]:
        """How many configurations ran, why others did not, and what `configs` has asked for in vain."""
        if self._runs_all and not self._listed:
            yield Observation.unsupported(_NO_TUNER).but(symptom=UNJUDGED)
        for name, pin in self._pins.items():
            if not self._pinned(name, self._judged[name]):
                tuned = ", ".join(self._listed) or "none"
                why = "It never ran." if name in self._listed else f"The tuned kernels that were launched: {tuned}."
                yield Observation.unsupported(f"Not judged: {name} with {pin}. {why}").but(symptom=UNJUDGED)
        if not self._listed:
            return
        counts = ", ".join(map(self._count, self._listed))
        has_more = any(self._allowed[name] - self._judged[name] for name in self._listed)
        hint = ' configs="all" runs each one.' if has_more and not self._runs_all and not self._pins else ""
        yield Observation.remark(f"Configurations of Triton's tuner that ran: {counts}.{hint}")
        if self._untimed:
            yield Observation.remark(
                f"Not checked: the tuner's own choice for {', '.join(self._untimed)}, with too many configurations to "
                "time. A choice that it has made is used, so call the kernel on the examples first."
            )
        for name, reasons in self._unfit.items():
            (label, reason), *others = reasons.items()
            more = f" and {len(others)} more" if others else ""
            yield Observation.remark(f"Not checked where it does not fit: {name} with {label}{more}. {reason}")

    def _count(self, name: str) -> str:
        pruned = len(self._listed[name] - self._allowed[name])
        count = f"{len(self._judged[name])} of {len(self._listed[name])} for {name}"
        return f"{count} (its author prunes {pruned})" if pruned else count


def _settings(label: str) -> set[str]:
    return set(label.replace(" ", "").split(","))


def each_configuration(
    usual: Turn, faults: Sequence[Result], names: Sequence[str], check: Callable[[Turn], Iterator[Result]]
) -> Iterator[Result]:
    """Checks a case again with every other configuration of these kernels. It had `faults` with the `usual` ones.

    Only one kernel varies at a time. A fault is `blamed` on it if it is new, or if another of its configurations
    passes. Any other is one that the case has reported already.
    """
    kept, faults = dict(usual.launched), [r for r in faults if r.symptom != WHILE_TUNING]
    for name in names:
        found, in_doubt = {kept[name]: list(faults)}, list(faults)
        for label in [label for label in usual.allowed[name] if label != kept[name]]:
            for result in check(Turn(forced={**kept, name: label}, varied=name)):
                if result.configs.get(name) != label:  # that kernel has not been launched yet, or this does not fit
                    yield from [result] if result.symptom == FATAL else []
                    continue
                own = found.setdefault(label, [])
                own += [result] if result._is_fault else []
                if not result._is_fault:
                    yield result
                elif _is_among(result, faults):
                    in_doubt.append(result)
                else:
                    yield dataclasses.replace(result, blamed=name)
        for fault in in_doubt:
            spoilers = (Quantity.VALUE, fault.quantity)
            if name in fault.configs and any(all(r.quantity not in spoilers for r in own) for own in found.values()):
                yield dataclasses.replace(fault, blamed=name)
        no_worse = [label for label, own in found.items() if all(_is_among(fault, faults) for fault in own)]
        kept[name] = min(no_worse, key=lambda label: len(found[label]))  # a faulty one would spoil the next kernel's
        faults = found[kept[name]]


def _is_among(fault: Result, others: Sequence[Result]) -> bool:
    return any(is_as_bad(other, fault) for other in others)
