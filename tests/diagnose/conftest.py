import re
import runpy

import pytest
import torch


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def run_script(one_thread, monkeypatch):
    """The exit status of a finding's script."""

    def run(file, *arguments):
        monkeypatch.setattr("sys.argv", [str(file), *arguments])
        assert not re.search(r"^(import|from) bnaudit", file.read_text(), re.MULTILINE)
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(file), run_name="__main__")
        return ended.value.code

    return run
