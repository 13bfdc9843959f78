"""A scratch project that uses the gate."""

import shlex
from textwrap import dedent, indent

PLUGIN = ("-p", "bnaudit.pytest_plugin", "-p", "no:cacheprovider", "--assert=plain")
HEADER = """\
import pytest
import torch
from torch.nn.functional import batch_norm

import bnaudit
from bnaudit.selftest.catalogue import FAULTY, SOUND

SMALL = dict(dtype="fp32", shape=(3, 4, 5, 7), range="typical", layout="contiguous")  # a handful of cases

def off_by(share, when=lambda x, training: True):
    def kernel(x, *rest):
        y = SOUND["two_pass"](x, *rest)
        return y * (1 + share) if when(x, rest[4]) else y
    return kernel

"""


class Project:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path

    def tests(self, source, file="test_bn.py"):
        (self.path / file).parent.mkdir(exist_ok=True)
        (self.path / file).write_text(HEADER + dedent(source))

    def gate(self, body):
        self.tests(f"def test_bn(bn_audit):\n{indent(dedent(body), '    ')}\n")

    def run(self, *arguments, status=None, isolated=False):
        """Run pytest, and check its exit status if one is given."""
        runner = self.pytester.runpytest_subprocess if isolated else self.pytester.runpytest_inprocess
        result = runner(*PLUGIN, *arguments)
        result.text = "\n".join(result.outlines + result.errlines)
        assert status is None or result.ret == status, result.text
        return result

    def passes(self, *arguments):
        return self.run(*arguments, status=0).text

    def fails(self, *arguments):
        return self.run(*arguments, status=1).text

    def update(self, *arguments):
        return self.passes("--bnaudit-update", *arguments)

    def baselines(self):
        files = sorted(self.path.rglob("bnaudit_baselines/**/*.json"))
        return {str(file.relative_to(self.path)): file.read_bytes() for file in files}

    @property
    def baseline(self):
        (name,) = self.baselines()
        return self.path / name


def command_after(label, text):
    """The arguments of the command that a message gives after `label`."""
    line = next(line for line in text.splitlines() if label in line and not line.startswith("FAILED"))
    return shlex.split(line.partition(label)[2])
