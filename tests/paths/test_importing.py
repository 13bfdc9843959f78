"""The code that is audited is the code that the user means."""

import sys
from types import ModuleType

import pytest

import bnaudit
from bnaudit.paths.importing import forgetting_imports, import_source

SMALL = {"dtype": "fp32", "shape": (3, 4, 5, 7), "range": "narrow", "layout": "contiguous"}
IMPL = "from bnaudit.selftest.catalogue import two_pass\n\ndef bn(*a):\n    return {} * two_pass(*a)\n"
AT_THE_TOP = "import impl\n\ndef {}(*a):\n    return impl.bn(*a)\n"
IN_THE_CALL = "def {}(*a):\n    import impl\n    return impl.bn(*a)\n"


@pytest.fixture(autouse=True)
def without_bytecode_or_diagnosis(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for stage in ("begin_diagnosis", "diagnose"):
        monkeypatch.setattr(f"bnaudit.engine.stages.RunBuilder.{stage}", lambda _: None)


def version(folder, name, factor, wrapper):
    folder.mkdir()
    (folder / "impl.py").write_text(IMPL.format(factor))
    (folder / "bn.py").write_text(wrapper.format(name))
    return f"{folder}/bn.py:{name}"


def verdicts(*kernels, **options):
    return [result.verdict for result in bnaudit.sweep(list(kernels), **SMALL, **options).results]


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [AT_THE_TOP, IN_THE_CALL], ids=["top", "call"])
def test_each_kernel_gets_its_own_sibling(tmp_path, wrapper):
    old, new = version(tmp_path / "v1", "old", 1, wrapper), version(tmp_path / "v2", "new", 2, wrapper)
    assert verdicts(old, new) == ["sound", "wrong"]
    assert "impl" not in sys.modules


def test_a_sibling_comes_before_an_installed_namesake(tmp_path, monkeypatch):
    version(tmp_path / "site", "unused", 1, AT_THE_TOP)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setitem(sys.modules, "impl", ModuleType("impl"))
    before = sys.modules.get("impl")
    assert verdicts(version(tmp_path / "v2", "new", 2, AT_THE_TOP)) == ["wrong"]
    assert sys.modules.get("impl") is before


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [AT_THE_TOP, IN_THE_CALL], ids=["top", "call"])
def test_an_edit_to_a_sibling_is_noticed(tmp_path, wrapper):
    kernel = version(tmp_path / "v1", "bn", 1, wrapper)
    assert verdicts(kernel, out=tmp_path / "run") == ["sound"]
    assert verdicts(kernel, out=tmp_path / "run", resume=True) == ["sound"]
    (tmp_path / "v1/impl.py").write_text(IMPL.format(2))
    with pytest.raises(ValueError, match=r"cannot resume .*impl\.py has changed"):
        verdicts(kernel, out=tmp_path / "run", resume=True)
    assert verdicts(kernel) == ["wrong"]


def test_a_file_in_this_process_never_gets_another_folders_sibling(tmp_path):
    old, new = version(tmp_path / "v1", "old", 1, AT_THE_TOP), version(tmp_path / "v2", "new", 2, AT_THE_TOP)
    with forgetting_imports():
        import_source(old)
        with pytest.raises(ValueError, match=r"has a module impl, and .*v1/impl\.py is loaded"):
            import_source(new)
    with forgetting_imports():
        assert import_source(new)[0].__globals__["impl"].__file__ == str(tmp_path / "v2/impl.py")
    assert "impl" not in sys.modules
