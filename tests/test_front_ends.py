"""Whichever way a kernel is audited, it cannot pass without a word on what it left out."""

import shutil
import tempfile
import warnings
from itertools import product
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
from dumps.calls import answer_to

import bnaudit
from bnaudit.engine import sweeping
from bnaudit.engine.request import SweepRequest
from bnaudit.paths.importing import import_source

OPTIONS = {"dtype": "fp32", "shape": "3,4,5,7", "range": "typical"}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name}", value)]
# Each part of the work: as a kernel tells it, and as a program does from an exported case.
PARTS = {
    "training": ("training", lambda case: case["training"]),
    "eval": ("not training", lambda case: not case["training"]),
    "channels-last": ("x.stride(1) == 1", None),
    "offset": ("x.is_contiguous() and x.storage_offset()", None),
    "frozen input": ("torch.is_grad_enabled() and not x.requires_grad", None),
    "threads": ("torch.get_num_threads() > 1", None),
}
ACTIONS = {
    "decline": "raise NotImplementedError('not this')",
    "omit": "return two_pass(x, mean, var, weight, bias if bias is None else bias.detach(), training, *rest)",
    "spoil": "return 1.05 * two_pass(x, mean, var, weight, bias, training, *rest)",
}


def kernel_file(folder, condition="False", action="pass"):
    (file := folder / "kernel.py").write_text(
        dedent(f"""
        import bnaudit, torch
        from bnaudit.selftest.catalogue import two_pass

        @bnaudit.kernel(may_decline=True)
        def bn(x, mean, var, weight, bias, training, *rest):
            if {condition}:
                {action}
            return two_pass(x, mean, var, weight, bias, training, *rest)
        """)
    )
    return f"{file}:bn"


@pytest.fixture
def outcomes(bnaudit_command, project, monkeypatch, in_this_process):
    """Yields each front end's name, whether it passed, and all that it said."""
    for stage in ("begin_diagnosis", "diagnose", "spot_check"):
        monkeypatch.setattr(f"bnaudit.engine.stages.RunBuilder.{stage}", lambda _: None)
    monkeypatch.setattr("bnaudit.cli.summary.write_report", lambda *_: None)

    def of_command(*arguments):
        done = bnaudit_command(*arguments)
        assert done.status in (0, 1), done.err
        return done.status == 0, done.out + done.err

    def of_assertion(kernel, required):
        with warnings.catch_warnings(record=True, action="always") as shown:
            try:
                bnaudit.assert_accurate(import_source(kernel)[0], **OPTIONS, require_all=required)
            except AssertionError as error:
                return False, str(error)
        return True, " ".join(str(warning.message) for warning in shown)

    def of_gate(kernel, required, baseline_from):
        call = "from bnaudit.paths.importing import import_source\nbn_audit(import_source({!r})[0], **{})"
        project.gate(call.format(baseline_from, OPTIONS))
        project.update()
        project.gate(call.format(kernel, OPTIONS | {"require_all": required}))
        done = project.run()
        return done.ret == 0, done.text

    def of_export(folder, holds, action, flags):
        cases = Path(shutil.copytree(project.path / "export", folder / "export"))
        for case in cases.glob("0*"):
            inputs = {file.stem: np.load(file) for file in case.glob("*.npy")}
            outputs = dict(answer_to(inputs))
            if holds(inputs) and action == "decline":
                (case / "unsupported.txt").write_text("not this")
                continue
            if holds(inputs):
                outputs |= {"y": outputs["y"] * np.float32(1.05)} if action == "spoil" else {"dbias": None}
            np.savez(cases / case.name, **outputs)
        return of_command("check", cases, "--out", folder / "checked", *flags)

    def run(part, action, required):
        folder, flags = Path(tempfile.mkdtemp(dir=project.path)), ["--require-all"] if required else []
        kernel = kernel_file(folder, PARTS[part][0], ACTIONS[action])
        # A known fault is no regression, so the past is a sound kernel's. A decline is as old as the kernel.
        past = kernel if action == "decline" else sound
        yield "assert_accurate", *of_assertion(kernel, required)
        yield "gate", *of_gate(kernel, required, past)
        for shard in (1, 2):
            sweeping.sweep(
                SweepRequest(kernel=kernel, **OPTIONS, shard=f"{shard}/2", out=folder / str(shard)),
                in_workers=False,
            )
        yield (
            "merge",
            *of_command("merge", folder / "1", folder / "2", "--out", folder / "run", "--strict", *flags),
        )
        yield "sweep", *of_command("sweep", "--kernel", kernel, *FLAGS, "--strict", *flags)
        old = folder / "run" if action == "decline" else project.path / "sound"
        yield "compare", *of_command("compare", old, folder / "run", *flags)
        if holds := PARTS[part][1]:
            yield "check", *of_export(folder, holds, action, flags)

    sound = kernel_file(project.path)
    bnaudit.sweep(sound, **OPTIONS, out=project.path / "sound")
    assert (
        bnaudit_command(
            "export", *FLAGS, "--layout", "channels_last", "--out", project.path / "export"
        ).status
        == 0
    )
    return run


QUICK = [
    ("training", "decline", False),
    ("eval", "omit", False),
    ("eval", "decline", True),
    ("offset", "spoil", False),
]
OTHERS = [each for each in product(PARTS, ACTIONS, (False, True)) if each not in QUICK][::3]


@pytest.mark.parametrize(
    ("part", "action", "required"),
    [*QUICK, *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS)],
)
def test_no_front_end_passes_in_silence(outcomes, part, action, required):
    for front_end, passed, said in outcomes(part, action, required):
        if action == "decline":
            assert passed != required, (front_end, said)
            assert "declined" in said, (front_end, said)
        else:
            assert not passed or (front_end == "check" and "dbias" in said), (front_end, said)
