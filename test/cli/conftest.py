import sys

import pytest

from machin.cli import main


@pytest.fixture
def machin(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["machin", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        captured = capsys.readouterr()
        assert exit.value.code == status, captured.err
        return captured.err if status == 2 else captured.out

    return run
