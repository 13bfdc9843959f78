"""Runs whose every figure is chosen by the test, and a reader for the pages made from them."""

from dataclasses import dataclass, field
from html.parser import HTMLParser
from itertools import product

from support.records import replace

from bnaudit.cases.recipe import Recipe, Strides
from bnaudit.report.assembly import report_page
from bnaudit.results import (
    LIMIT,
    Finding,
    Measurement,
    OutputError,
    PathInfo,
    Plan,
    RootCause,
    RunData,
    SafeLimits,
    worst_verdict,
)
from bnaudit.results.conditions import Condition, Conditions
from bnaudit.results.plan import Workload

AWKWARD = '=<b id=mine>$\\frac{1$ & "q" {{ 7 * 7 }} </script></pre></svg> [red] 核'
NARROW = {"values": "uniform", "weights": "uniform", "gradient": "uniform", "running": "initial"}
LAYERS = {"cnn": (32, 64, 7, 7), "mlp": (4096, 64)}
SIZES, OFFSETS = (16, 1024, 65536), (0, 16, 1024)


def error(ratio, **figures):
    usual = {
        "size_ulps": ratio / 256,
        "elements": 8,
        "histogram": (8,),
        "index": (0, 1),
        "got": 1.5,
        "exact": 1.25,
    }
    return OutputError(
        **{"verdict": "lossy" if ratio > LIMIT else "sound", "ratio": ratio, **usual, **figures}
    )


NAN = error(0.0, verdict="wrong", fault="non_finite", non_finite=8, histogram=(), got=None)


def measured(path="kernel.a", y=1.0, dx=1.0, *, series="cover", stage="grid", layout="contiguous", **recipe):
    outputs = {name: e if isinstance(e, OutputError) else error(e) for name, e in {"y": y, "dx": dx}.items()}
    recipe = Recipe(**{"dtype": "fp16", "strides": Strides.uniform(layout), **recipe})
    verdict = worst_verdict(e.verdict for e in outputs.values())
    return Measurement(path, recipe, verdict, outputs, stage=stage, series=series)


def crashed(path="kernel.a", message="killed by SIGSEGV", **recipe):
    return replace(measured(path, **recipe), verdict="crashed", outputs={}, message=message)


def timed(path, seconds, y=1.0, threads=1, **recipe):
    return replace(
        measured(path, y, stage="timing", series="resnet", **recipe), seconds=seconds, threads=threads
    )


def on_workload(path, name, relative=2e-4, seconds=1.0, threads=1, rounding=2e-4, **recipe):
    """A layer whose y and dx are lossy, and off by `relative`; which may also be an error of its own."""
    y = relative
    if not isinstance(y, OutputError):
        y = error(100.0, relative=relative, rounding=rounding, size_ulps=4.0)
    layer = {"shape": LAYERS[name], **recipe}
    m = measured(path, y, error(100.0, relative=rounding), stage="timing", series=name, **layer)
    return replace(m, seconds=seconds, threads=threads)


def forward_only(m):
    return replace(m, recipe=m.recipe.but(autograd="no_grad"), outputs={"y": m.outputs["y"]})


def graded_run(measurements, paths=(), **fields):
    """A run with the workloads that the measurements are of. Each path has the layouts that it ran."""
    layouts = {
        m.path: tuple({o.recipe.layout: 0 for o in measurements if o.path == m.path}) for m in measurements
    }
    given = {path.name: path for path in paths}
    paths = [replace(given.get(name, PathInfo(name)), layouts=own) for name, own in layouts.items()]
    run = run_of(measurements, paths, **fields)
    names = dict.fromkeys(m.series for m in measurements if m.series in LAYERS)
    workloads = tuple(Workload(name, f"a {name}", (LAYERS[name],), 3) for name in names)
    return replace(run, plan=replace(run.plan, workloads=workloads))


def finding(id, measurement, ranges=("typical",), title="A long sum", **texts):
    output = measurement.worst_output or ""
    texts = {"cause": "serial_sum", "evidence": "It grows with n.", "remedy": "Sum pairwise.", **texts}
    cases = {"worst": measurement, "worst_output": output, "smallest": measurement}
    return Finding(id, title=title, output=output, ranges=ranges, cases=3, **cases, **texts)


def with_defect(run, *failing, kind="precision", when=(), root=None, **texts):
    """The run with one more root cause, which has a finding for each of these measurements."""
    number, first = len(run.root_causes) + 1, len(run.findings) + 1
    texts = {"script": "pass", **texts}
    own = [finding(f"F{i}", m, repro=f"repro/F{i}.py", **texts) for i, m in enumerate(failing, first)]
    conditions = Conditions(tuple((Condition(*each),) for each in when))
    lead = own[0]
    cause = RootCause(
        f"R{number}",
        kind,
        lead.cause,
        "statistics",
        lead.title,
        lead.evidence,
        lead.remedy,
        conditions={m.path: conditions for m in failing},
        identity=(lead.title,),
        findings=tuple(each.id for each in own),
        **root or {},
    )
    return replace(run, findings=(*run.findings, *own), root_causes=(*run.root_causes, cause))


def run_of(measurements, paths=(), **fields):
    known = {path.name: path for path in paths}
    infos = {m.path: known.get(m.path, PathInfo(m.path)) for m in measurements} | known
    plan = Plan(
        tuple(dict.fromkeys(m.recipe.dtype for m in measurements)) or ("fp16",),
        tuple(dict.fromkeys(m.recipe.params for m in measurements)) or ("fp32",),
    )
    targets = tuple(target for path in infos.values() for target in plan.targets(path))
    return RunData(
        **{"plan": plan, "complete": True, **fields},
        paths=tuple(infos.values()),
        targets=targets,
        measurements=tuple(measurements),
    )


def swept(path, growth, **recipe):
    """Every series of a grid. The ratio in y is n ** growth, and 4 times that at the largest offset."""
    return [
        measured(path, series="narrow", **NARROW, **recipe),
        *(
            measured(
                path,
                n**growth * (4 if offset > 16 else 1),
                series="map",
                shape=(n, 2),
                offset=offset,
                **recipe,
            )
            for n, offset in product(SIZES, OFFSETS)
        ),
        *(measured(path, series="magnitude", scale=scale, **recipe) for scale in (-12, 0, 12)),
        *(timed(path, 0.01 / threads, threads=threads, **recipe) for threads in (1, 2)),
    ]


def full_run(name="kernel.serial", text="plain"):
    """Every section of the report has something to show. `text` goes wherever a user's words can."""
    lossy = [replace(m, implementation=text, notes=(text,)) for m in swept(name, 1.0)]
    crash, declined = (
        crashed("kernel.flaky", text),
        replace(crashed(name, text, seed=1), verdict="unsupported"),
    )
    texts = dict.fromkeys(("evidence", "remedy", "script", "repro"), text)
    return run_of(
        [*swept("kernel.tree", 0.0), *lossy, *swept(name, 1.0, params="cast"), crash, declined],
        [
            PathInfo(name, text, text, libraries={text: text}),
            PathInfo("gpu.absent", unavailable={"fp16": text}),
        ],
        findings=(finding("F1", crash, title=text, cause="crash"), finding("F2", lossy[9], **texts)),
        limits=(
            SafeLimits(name, "fp16", "fp32", 32, 1024, -12, 12, ("offset",)),
            SafeLimits(name, "fp16", "cast"),
        ),
        environments={"key": {"cpu": text, "torch": text}},
        remarks=(text,),
        command=text,
    )


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    def walk(self):
        for child in self.children:
            if isinstance(child, Element):
                yield child
                yield from child.walk()

    def all(self, tag=None, **attributes):
        wanted = {key.replace("_", "-"): value for key, value in attributes.items()}.items()
        return [e for e in self.walk() if tag in (None, e.tag) and wanted <= e.attributes.items()]

    def __getitem__(self, id):
        (element,) = self.all(id=id)
        return element

    def _raw(self):
        return "".join(child if isinstance(child, str) else child._raw() for child in self.children)

    @property
    def text(self):
        return " ".join(self._raw().split())

    @property
    def rows(self):
        return [[cell.text for cell in row.children if isinstance(cell, Element)] for row in self.all("tr")]


class _Reader(HTMLParser):
    """Stricter than a browser: every element must be closed, in order."""

    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_startendtag(self, tag, attributes):
        self.open[-1].children.append(Element(tag, dict(attributes)))

    def handle_starttag(self, tag, attributes):
        self.handle_startendtag(tag, attributes)
        if tag not in ("meta", "link", "br", "wbr", "input", "img"):
            self.open.append(self.open[-1].children[-1])

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parsed(html):
    reader = _Reader()
    reader.feed(html)
    (root,) = reader.open
    return root


def page_of(*runs):
    return parsed(report_page(runs, ()))
