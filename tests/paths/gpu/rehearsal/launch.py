"""One step of a rehearsal: `launch.py LEDGER sweep OPTION...` or `launch.py LEDGER checklist`."""

import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path

HERE = Path(__file__).parent
sys.path[0] = str(HERE.parents[2])

from paths.gpu.rehearsal import layers, ledger  # noqa: E402

STAND_INS = {
    "cudnn.spatial": "host_spatial",
    "cudnn.persistent": "host_persistent",
    "cudnn.fused_add_relu": "host_fused",
    "torch.cuda.native": "host_native",
    "torch.cuda.default": "host_default",
    "torch.cuda.add_relu": "host_add_relu",
    "triton.fused_add_relu": "host_own_op",
    "torch.compile.cuda": "host_compiled",
}


def sweep(*options):
    from bnaudit import cli, paths
    from bnaudit.inputs.workloads import NETWORKS

    for name, network in NETWORKS.items():
        if "batch_norm" not in network.ops:
            continue
        fields = ("layers", "quick", "default", "deep_adds")
        NETWORKS[name] = replace(
            network, **{f: tuple(map(layers.shrunk, getattr(network, f))) for f in fields}
        )
    # The stand-ins are given as kernels, and the built-in paths that they stand for never fail a sweep.
    sys.argv[1:], options = ["sweep", "--exit-zero"], iter(options)
    for option in options:
        if option == "--path":
            names = (path.name for path in paths.matching([next(options)]) if path.name in STAND_INS)
            sys.argv += [f"--kernel={HERE / 'stand_ins.py'}:{STAND_INS[name]}" for name in names]
        else:
            sys.argv.append(option)
    cli.main()


def checklist():
    from paths.gpu.rehearsal import stand_ins

    script = runpy.run_path(str(HERE.parents[3] / "benchmarks" / "gpu_checklist.py"))
    for question in script["QUESTIONS"]:
        script["ask"](question, script["Bench"](stand_ins.library, "cpu", sizes=((2, 3), (4, 5))))
    stand_ins.ledger.add("sessions", stand_ins.recorder.sessions)
    stand_ins.ledger.add("records", stand_ins.recorder.records)


if __name__ == "__main__":
    os.environ[ledger.FOLDER], step, *arguments = sys.argv[1:]
    {"sweep": sweep, "checklist": checklist}[step](*arguments)
