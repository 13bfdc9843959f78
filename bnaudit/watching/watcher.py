"""Deciding which calls to judge, and judging them, without the run's noticing."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._guards import TracingContext

from bnaudit.measure.scorer import warm_up
from bnaudit.norms.ops import OPS
from bnaudit.norms.outputs import GRADIENT_SUMS, RUNNING_STATISTICS
from bnaudit.paths.cuda_device import device_versions
from bnaudit.results.workloads import Grading
from bnaudit.system.machine import keeping_subnormals
from bnaudit.tracing.boundary import Boundary, Formula, UnreadableLayerError, has_moving_averages, vectors_now
from bnaudit.tracing.call import CapturedCall
from bnaudit.tracing.gradients import on_backward
from bnaudit.tracing.intercept_calls import LayerCall, Listener, LiveCall
from bnaudit.tracing.modules import HALVES
from bnaudit.tracing.nested_tensors import floats_in
from bnaudit.tracing.norm_layers import possible_ops
from bnaudit.tracing.tensors import is_readable
from bnaudit.watching import copies
from bnaudit.watching.coverage import MOST_LAYERS, Coverage
from bnaudit.watching.judging import Judged, is_finite, judge
from bnaudit.watching.layer import LayerWatch, Stream, Taken
from bnaudit.watching.layer_names import Names, Site
from bnaudit.watching.non_finite import NonFiniteWatch, bad_units
from bnaudit.watching.records import Moment
from bnaudit.watching.replay.plain_norms import Source
from bnaudit.watching.replay.references import References
from bnaudit.watching.routine import Routine
from bnaudit.watching.snapshot import Snapshot
from bnaudit.wording import one_line

TIME_SHARE, FREE_SECONDS = 0.01, 0.5  # that sampling may take of a run
LEAST_GAP = 4  # steps between two samples of a layer
_FOLLOWED_AT_ONCE = 3  # layers with fp32 statistics, which hardly ever stall
_MOST_WAITING = 1 << 27  # elements, in the samples that are kept whole until their gradients come
_MOST_KEPT = 1 << 25  # elements, in the worst calls that wait for a diagnosis
_MOST_TROUBLES = 5
_MOST_URGENT = 8  # inaccurate layers, each of which is saved at once


@dataclass(frozen=True, eq=False)
class WorstCall:
    grading: Grading
    layer: str
    taken: Taken
    judged: Judged


def _kernel_of(call: CapturedCall, y: Tensor) -> str:
    node = "" if y.grad_fn is None else y.grad_fn.name()
    return "cuDNN" if node.startswith("Cudnn") else "MIOpen" if node.startswith("Miopen") else call.kernel


def distributed_rank() -> int | None:
    group = torch.distributed
    is_one_of_several = group.is_available() and group.is_initialized() and group.get_world_size() > 1
    return group.get_rank() if is_one_of_several else None


class Watcher(Listener):
    """`on_news` is called whenever more is known, with whether it is a new fault."""

    def __init__(
        self,
        ops: Sequence[str],
        every: int | None,
        channels: int | None,
        references: References,
        on_news: Callable[[bool], None],
    ) -> None:
        self._references = references
        self._every, self._channels, self._on_news = every, channels, on_news
        self._lock = threading.RLock()
        self.coverage = Coverage(ops)
        self._names = Names(None, self._named)
        self._streams = self._samples = 0
        self._inaccurate: set[str] = set()
        self._told = 0, 0  # samples and faults
        self._waiting_at = Moment(0), 0  # and the elements of that step's whole samples
        self._has_model = self._has_seen_dynamo = False
        self._unfit: dict[str, str] = {}  # why, by layer
        self.ops = ops
        self._is_open = True
        self._latest_call: tuple[Site, Moment, torch.dtype | None] | None = None  # with its autocast
        self._routines: dict[int, Routine] = {}  # by the id of the running variance
        self._latest_site: Site | None = None  # of a call whose gradients will be heard
        self._next_in_turn = lru_cache(1)(self._whose_turn)
        self.started, self.seconds = time.perf_counter(), 0.0  # and how long was ours
        self.layers: dict[str, LayerWatch] = {}
        self.non_finite = NonFiniteWatch()
        self.worst: WorstCall | None = None
        self.snapshot: Snapshot | None = None  # of the first pass in which an input had lost its digits
        self.troubles: list[str] = []
        self.rank: int | None = None
        self.devices: dict[str, str] = {}

    def start(self, model: nn.Module | None) -> None:
        self.started = time.perf_counter()
        with self.quietly():
            self._names = Names(model, self._named)
            self._has_model = model is not None
            if model is None:
                self.coverage.follow_existing(self.claims)
            warm_up()  # or the first layer's share of the time would go on loading the scorer

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        """For reading what is known, from any thread, with our errors let through."""
        with self._lock, torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            yield

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Hide our operators from autograd and the user's modes, and our errors from the user's loop."""
        with self._lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            had_grad = torch.is_grad_enabled()
            torch._C._set_grad_enabled(False)  # torch.no_grad costs several times as much
            started = time.perf_counter()
            try:
                yield
            except Exception as error:
                if len(self.troubles) < _MOST_TROUBLES and one_line(error) not in self.troubles:
                    self.troubles.append(one_line(error))
            finally:
                torch._C._set_grad_enabled(had_grad)
                self.seconds += time.perf_counter() - started

    def _named(self, module: nn.Module, name: str) -> None:
        if possible_ops(module) or self.claims(module):
            self.coverage.follow(module, name=name)

    def claims(self, module: nn.Module) -> bool:
        return self._references.given_for(module) is not None

    def built(self, module: nn.Module, vector: Tensor) -> None:
        if not self._has_model:
            self.coverage.follow(module, vector=vector)

    def hidden(self, op: str, is_training: bool) -> None:
        self.coverage.hidden.add((op, is_training))
        self._has_seen_dynamo |= TracingContext.try_get() is not None
        self._tell_news()

    def returned(self, module: nn.Module, result: Any) -> None:
        if self._latest_call and (root := self._latest_call[0].root) and root() is module:
            latest, self._latest_call = self._latest_call, None
            self.non_finite.output(*latest, floats_in(result))
            self._tell_news()

    def compiling(self) -> None:
        self.coverage.has_compiled = True
        self._tell_news()

    def missed(self, module: nn.Module, reason: str, whole: LayerCall | None) -> None:
        is_watched = self.claims(module) or not set(self.ops).isdisjoint(possible_ops(module))
        if whole and is_watched and (site := self._names.site(module)):
            self._judge_whole(site, whole, reason)
        else:
            self.doubted(module, reason)

    def doubted(self, module: nn.Module, reason: str) -> None:
        if self._names.site(module):
            self.coverage.note_missed(module, reason)

    def _judge_whole(self, site: Site, whole: LayerCall, reason: str) -> None:
        """A layer that is no plain norm, by a copy of it beside a reference."""
        if (call := copies.as_call(whole)) is None:
            self.coverage.note_missed(whole.module, reason)
            return
        layer = self.layers.setdefault(site.name, LayerWatch(site.name, site.kind, call.op))
        kind = "whole", whole.module.training, floats_in(whole.result)[0].requires_grad, call.x.dtype
        self._streams += kind not in layer.streams
        stream, is_repeat = layer.streams.setdefault(kind, Stream()), torch._C._current_graph_task_id() != -1
        moment = layer.count(site, replace(call, training=whole.module.training), is_new_step=not is_repeat)
        self._latest_call = site, moment, call.autocast
        self.non_finite.forward(site, moment, call, lambda call, output: "")
        made = {(event.layer, event.step) for event in self.non_finite.events if event.made}
        is_due = (site.name, moment.step) in made or self._is_due(stream, moment)
        if is_due and all(map(is_finite, (call.x, *call.vectors.values()))):
            with self._charging(stream):
                stream.due = moment.step + (self._every or LEAST_GAP)
                given = self._references.given_for(whole.module)
                if gap := copies.judge_a_copy(layer, stream, whole, call, moment, given):
                    self.coverage.note_missed(whole.module, f"{reason}. {gap}")
            self._count_sample(layer)
        self._tell_news()

    def _count_sample(self, layer: LayerWatch) -> None:
        self._samples += 1
        if layer.worst_call:
            self._inaccurate.add(layer.name)
            self._forget_least_harmful()

    def _site(self, live: LiveCall) -> Site | None:
        if isinstance(live.call, Boundary):
            module = live.call.module
            return None if self.coverage.computes_other_op(module) else self._names.site(module)
        site = self._names.site(None, live.owned, live.call.training and OPS[live.call.op].has_running)
        self.coverage.calls_outside += site is None
        return site

    def counts_as_routine(self, x: Tensor, running_var: Tensor) -> bool:
        routine, site = self._routines.get(id(running_var)), self._latest_site
        if not (routine and site and routine.root is site.root and routine.is_like(x, running_var)):
            return False
        layer, moment = routine.layer, Moment(routine.layer.steps[True])
        if self._is_due(routine.stream, moment) or layer in self._next_in_turn(moment, len(self.layers)):
            return False
        is_repeat = torch._C._current_graph_task_id() != -1
        return not (is_repeat or self.non_finite.events) and layer.count_in(site.during.number)

    def heard(self, live: LiveCall) -> None:
        x = live.call.x
        if not x.numel() or not (site := self._site(live)):
            return
        if site.name not in self.layers and len(self.layers) >= MOST_LAYERS:
            self.coverage.has_too_many = True
            return
        self.coverage.has_replicas |= site.is_replica
        is_boundary = isinstance(live.call, Boundary)
        is_repeat = torch._C._current_graph_task_id() != -1
        training = live.call.module.training if isinstance(live.call, Boundary) else live.call.training
        kind = (
            is_boundary,
            training,
            live.y.requires_grad,
            is_repeat,
            x.dtype,
            x.stride()[1:2] == (1,),
            x.ndim,
        )
        known = self.layers.get(site.name)
        stream = (known and known.streams.get(kind)) or Stream()
        call = self._settled(live, live.call, site, stream) if isinstance(live.call, Boundary) else live.call
        if call is None:
            return
        layer = self.layers[site.name] = known or LayerWatch(site.name, site.kind, call.op)
        self._streams += kind not in layer.streams
        layer.streams[kind] = stream
        moment = layer.count(site, call, is_new_step=not is_repeat)
        if live.has_own_backward:
            wanted = [name for name, tensor in live.inputs.items() if tensor.requires_grad]
            layer.has_own_backward |= "dx" in wanted or (bool(wanted) and site.is_training)
        self._latest_call = None if is_repeat else (site, moment, call.autocast)
        if known is None and site.is_module and not is_boundary and site.kind not in OPS[call.op].modules:
            layer.remarks.add(
                "only its call of PyTorch's operator is judged; a reference would cover the rest"
            )
        self._follow_statistics(layer, call, moment, stream.formula)
        kernel, taken = _kernel_of(call, live.y), None
        if sample := self._due_sample(live, call, stream, moment):
            with self._charging(stream):
                self._judge(layer, stream.waiting)
                if isinstance(live.call, Boundary):
                    call = self._read_again(live.call, layer, stream)
                channels = range(call.units) if sample == "whole" else self._channels
                stream.retries += stream.is_behind
                stream.due = moment.step + (self._every or LEAST_GAP)
                taken = stream.waiting = layer.take(call, kernel, moment, stream, channels, site.root)
                if layer.lost_digits and not self.snapshot:
                    self.snapshot = Snapshot.of(site, moment, x.device.type, call.autocast)
                self._samples += 1
                if not live.y.requires_grad:
                    self._judge(layer, taken)
            self.rank = distributed_rank() if self.rank is None else self.rank
            if not call.x.is_cpu and not self.devices:
                self.devices = device_versions(str(call.x.device))
        self.non_finite.forward(
            site, moment, call, partial(self._examine, layer, kernel, moment, stream.formula)
        )

        if routine := Routine.of(live, site, layer, stream):
            self._routines[id(routine.running_var())] = routine
            self._latest_site = site if live.y.requires_grad else None

        # With no values, so that the graph does not hold them.
        if stream.blank is None or stream.blank.x.shape != call.x.shape:
            empty = torch.empty(call.x.shape, dtype=call.x.dtype, device="meta")
            stream.blank = replace(
                call, x=empty, vectors={}, outputs={}, boundary=call.boundary and nn.Identity()
            )
        blank = stream.blank

        def arrived(dy: Tensor, gradients: dict[str, Tensor]) -> None:
            is_plain = is_readable(dy) and all(
                type(each) is type(dy) or is_readable(each) for each in gradients.values()
            )
            with self.quietly():
                if self._is_open and is_plain:
                    layer.has_heard_gradients = True
                    stream.owed.update(gradients or ["dx"])
                    self.non_finite.backward(site, moment, blank, dy, gradients)
                    self._add_gradients(layer, stream, taken, blank, {"dy": dy, **gradients})
                    self._tell_news()

        on_backward(live.y, live.inputs, arrived, copies=is_boundary and taken is not None)
        self._tell_news()

    def _settled(self, live: LiveCall, boundary: Boundary, site: Site, stream: Stream) -> CapturedCall | None:
        """A layer's call, by the formula of its first of this kind. None if it is not to be judged."""
        if stream.formula is not None:
            return boundary.as_call(stream.formula)
        is_shared = distributed_rank() is not None and boundary.module.training
        try:
            if is_shared and isinstance(boundary.module, nn.SyncBatchNorm):
                self.coverage.note_missed(boundary.module, "its statistics are those of every rank")
                return None
            # Fitting takes long, so a layer that fits nothing is not tried on every call.
            if site.name in self._unfit:
                raise UnreadableLayerError(self._unfit[site.name])
            formula = copies.formula_of(boundary, self.ops)
        except UnreadableLayerError as error:
            if is_finite(boundary.x):
                self._unfit[site.name] = str(error)
            if is_shared:  # a copy would wait for the other ranks
                self.doubted(boundary.module, str(error))
            else:
                self.missed(boundary.module, str(error), live.whole)
            return None
        if formula.op not in self.ops:
            self.coverage.note_other_op(boundary.module, formula.op)
            return None
        if is_shared and formula.training and OPS[formula.op].spans_batch:
            self.coverage.note_missed(boundary.module, "its statistics may be those of every rank")
            return None
        stream.formula = formula
        return boundary.as_call(formula)

    def _read_again(self, boundary: Boundary, layer: LayerWatch, stream: Stream) -> CapturedCall:
        stream.formula = boundary.formula(self.ops, stream.formula)
        call = boundary.as_call(stream.formula)
        statistics = [call.vectors[name] for name in RUNNING_STATISTICS if name in call.vectors]
        if call.training and statistics and all(map(is_finite, (call.x, *statistics))):
            layer.has_odd_statistics |= not has_moving_averages(call)
        return call

    @property
    def is_compiled(self) -> bool:
        return self.coverage.has_compiled or self._has_seen_dynamo

    def _tell_news(self) -> None:
        faults = min(len(self._inaccurate), _MOST_URGENT) + len(self.non_finite.events) + self.is_compiled
        before, self._told = self._told, (self._samples, faults)
        if before != self._told:
            self._on_news(before[1] != faults)

    def _follow_statistics(
        self, layer: LayerWatch, call: CapturedCall, moment: Moment, formula: Formula | None
    ) -> None:
        if call.boundary is not None and call.training and "running_var" in call.vectors:
            if call.vectors["running_var"].dtype not in HALVES:
                return
            # By its own rule, in which the momentum may weight either side.
            now = {name: t for name, t in vectors_now(call.boundary).items() if name in RUNNING_STATISTICS}
            call = replace(call, outputs=call.outputs | now, momentum=min(call.momentum, 1 - call.momentum))
            layer.may_stall_unseen |= not call.momentum
            layer.stall_source = layer.stall_source or Source.of(call, formula)
        if not call.outputs.keys() >= set(RUNNING_STATISTICS) or call.n < 2 or not call.momentum:
            return
        copy = layer.exact_copy
        takes_turns = not copy.is_following and call.outputs["running_mean"].dtype not in HALVES
        if takes_turns and layer not in self._next_in_turn(moment, len(self.layers)):
            return
        copy.take(call, moment.step)
        layer.rests_until = layer.rests_until if copy.is_following else moment.step + 1

    def _whose_turn(self, moment: Moment, known: int) -> list[LayerWatch]:
        """Those that have waited longest. The arguments say when to work that out again."""
        return sorted(self.layers.values(), key=lambda each: each.rests_until)[:_FOLLOWED_AT_ONCE]

    def _due_sample(self, live: LiveCall, call: CapturedCall, stream: Stream, moment: Moment) -> str:
        """How much of this call to judge: `part`, `whole`, or nothing.

        The gradients of a layer or RMS norm's parameters need every row, so even a large call is taken whole
        until they are judged, a few layers at a step.
        """
        if stream.waiting and stream.waiting.call and stream.waiting.moment == moment:
            return ""  # the layer runs twice in a step, and the first call's gradients are yet to come
        is_first = stream.waiting is None
        expected = [name for name, tensor in live.inputs.items() if tensor.requires_grad and is_first]
        lacks_sums = not set(GRADIENT_SUMS).isdisjoint([*expected, *stream.unjudged])
        if not OPS[call.op].has_channels and live.y.requires_grad and lacks_sums and stream.can_retry:
            if self._waiting_at[0] != moment:
                self._waiting_at = moment, 0
            if self._waiting_at[1] > _MOST_WAITING:
                return "part" if is_first else ""
            self._waiting_at = moment, self._waiting_at[1] + call.x.numel()
            return "whole"
        return "part" if stream.is_behind or self._is_due(stream, moment) else ""

    def _is_due(self, stream: Stream, moment: Moment) -> bool:
        allowed = FREE_SECONDS + TIME_SHARE * (time.perf_counter() - self.started)
        return moment.step >= stream.due and (bool(self._every) or stream.seconds <= allowed / self._streams)

    @contextmanager
    def _charging(self, stream: Stream) -> Iterator[None]:
        started = time.perf_counter()
        yield
        stream.seconds += time.perf_counter() - started

    def _add_gradients(
        self,
        layer: LayerWatch,
        stream: Stream,
        taken: Taken | None,
        whole: CapturedCall,
        gradients: dict[str, Tensor],
    ) -> None:
        if taken is None or taken.call is None:
            return
        with self._charging(stream):
            shaped = {n: whole.like_x(g) if n in ("dy", "dx") else g.flatten() for n, g in gradients.items()}
            taken.source.strides["dy"] = shaped["dy"].stride()
            few = whole.cut(shaped, taken.channels)
            taken.call = replace(taken.call, dy=few.pop("dy"), outputs=taken.call.outputs | few)
            self._judge(layer, taken)

    def _judge(self, layer: LayerWatch, taken: Taken | None) -> Grading | None:
        if taken is None or taken.call is None:
            return None
        call, taken.call = taken.call, None
        with keeping_subnormals(), np.errstate(all="ignore"):
            judged = judge(call)
        grading = layer.record(taken, judged)
        self._count_sample(layer)
        if judged and grading and (self.worst is None or grading.rank > self.worst.grading.rank):
            self.worst = WorstCall(grading, layer.name, taken, judged)
        return grading

    def _forget_least_harmful(self) -> None:
        holders = sorted(
            (each for each in self.layers.values() if each.worst_call),
            key=lambda each: each.worst_grading.rank,
        )
        while (
            len(holders) > 1 and sum(each.worst_call.size for each in holders if each.worst_call) > _MOST_KEPT
        ):
            holders.pop(0).worst_call = None

    def _examine(
        self,
        layer: LayerWatch,
        kernel: str,
        moment: Moment,
        formula: Formula | None,
        call: CapturedCall,
        output: str,
    ) -> str:
        taken = layer.take(
            call, kernel, moment, Stream(formula=formula), bad_units(call, call.outputs[output])
        )
        taken.overflowed = True
        if not (grading := self._judge(layer, taken)):
            return ""
        if grading.trouble == "overflow":
            fmt = taken.facts["dtype" if grading.output == "y" else "params"]
            return f": the exact answer is too large for {fmt}"
        return ": the exact answer is finite, so this is the kernel's fault"

    def finish(self) -> None:
        with self.quietly():
            self.non_finite.finish()
        for layer in self.layers.values():
            for stream in layer.streams.values():
                with self.quietly():
                    self._judge(layer, stream.waiting)
        self._is_open, self._latest_site, self._latest_call = False, None, None
        self.coverage.close()
