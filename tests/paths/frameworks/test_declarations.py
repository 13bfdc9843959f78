"""What holds whether or not the libraries are installed."""

import ast
import builtins
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from bnaudit.cases.case import Case
from bnaudit.paths import library_bridge, matching, resolve
from bnaudit.paths.library_bridge import Library, library_path

GLOBS = ("torch.compile.*", "onnxruntime.*", "flax.*", "keras.*", "paddle.*")
PATHS = matching(GLOBS)
PYPROJECT = Path(__file__).parents[3] / "pyproject.toml"
ABSENT = Library("absent", {"bnaudit_absent_library": "bnaudit-absent-library"})


def test_a_bare_sweep_runs_none_of_them_and_a_star_runs_all():
    names = {path.name for path in PATHS}
    assert not names & {path.name for path in matching([])}
    assert names <= {path.name for path in matching(["*"])}


def test_probing_imports_no_library():
    libraries = {"jax", "flax", "keras", "tensorflow", "onnx", "onnxruntime", "paddle", "torch"}
    program = (
        "import sys; from bnaudit.paths import matching\n"
        f"[path.info() for path in matching({GLOBS}) if path.device == 'cpu']\n"
        f"print({libraries} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize("name", ["onnxruntime.optimized", "flax.two_pass", "keras.xla", "paddle.nhwc"])
def test_a_missing_library_gives_an_install_command_that_exists(name, monkeypatch):
    monkeypatch.setattr(library_bridge, "find_spec", lambda name: None)
    path, extra = resolve(name), name.split(".")[0]
    reasons = path.info().unavailable
    assert tuple(reasons) == path.dtypes
    assert all(reason.endswith(f"pip install '.[{extra}]'") for reason in reasons.values())
    assert extra in tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"]


def test_a_folder_of_the_librarys_name_is_not_the_library(tmp_path, monkeypatch):
    (tmp_path / "bnaudit_absent_library").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert "needs bnaudit_absent_library" in ABSENT.why_missing()


def test_keras_2_is_not_mistaken_for_keras_3(monkeypatch):
    monkeypatch.setattr(library_bridge, "find_spec", lambda name: np.__spec__)
    monkeypatch.setattr(library_bridge, "_installed_version", lambda package: "2.15.0")
    assert "needs Keras 3, not 2.15.0" in resolve("keras.eager").why_unavailable("fp32")


def test_versions_come_from_the_installed_package():
    assert Library("", {"numpy": "numpy"}).versions() == {"numpy": np.__version__}
    assert ABSENT.versions() == {"bnaudit_absent_library": "unknown"}


def test_without_a_compiler_torch_compile_is_unavailable(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in resolve("torch.compile.cpu").why_unavailable("fp32")


def prepare_broken(call):
    import bnaudit_absent_library  # noqa: F401


def test_a_library_that_does_not_load_is_not_a_crash_of_its_kernel():
    path = library_path("broken", "", ABSENT, partial(prepare_broken), layout="contiguous")
    with pytest.raises(NotImplementedError, match="does not load: No module named 'bnaudit_absent_library'"):
        path.run(Case(np.ones((2, 1), np.float32)))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_a_script_defines_every_name_that_it_uses(path):
    """The GPU paths' scripts are never run here, so this is all that guards them."""
    namespace = {}
    exec(path.script, namespace)
    assert callable(namespace["run" if path.script_arrays == "numpy" else "batch_norm"])
    nodes = list(ast.walk(ast.parse(path.script)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    local |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert {node.id for node in names} - local - namespace.keys() - vars(builtins).keys() == set()
    assert "bnaudit" not in path.script
