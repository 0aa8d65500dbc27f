import inspect
import os
import subprocess
import sys

import pytest

import mvca_dask as md
from mvca_dask._cli import flags, main
from mvca_dask._cli.methods import METHODS


def flags_of(command):
    return {name for flag in command.params for name in flag.opts}


def as_flags(function, *but):
    names = set(inspect.signature(function).parameters) - {"self", *but}
    return {f"--{name.replace('_', '-')}" for name in names}


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.command)
def test_every_parameter_is_a_flag_of_the_same_name(method):
    estimator = getattr(md, method.estimator)
    wanted = as_flags(estimator) | as_flags(estimator.fit, "X", "y")
    assert wanted | as_flags(md.open_matrix, "source") <= flags_of(main.commands[method.command])
    ours = (method.size, *method.parameters, *method.fit_parameters)
    assert {f"--{flag.name.replace('_', '-')}" for flag in ours} == wanted


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from mvca_dask._cli import main\n"
        "for name in main.commands: main([name, '--help'], standalone_mode=False)\n"
        "sys.exit(' '.join({'numpy', 'dask', 'rich', 'zarr', 'yaml'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "--n-components" in done.stdout


def test_convert_leaves_scikit_learn_out_of_its_memory_budget(X, tmp_path):
    script = (
        "import sys; from mvca_dask._cli import main\n"
        "main(['convert', 'x.zarr', '-o', 'y.zarr'], standalone_mode=False)\n"
        "sys.exit('sklearn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "y.zarr").exists()


def test_the_package_runs_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "mvca_dask", "--version"], text=True)
    assert printed == f"mvca-dask, version {md.__version__}\n"


def test_a_count_stays_an_integer():
    assert [repr(flags.count_or_share(text)) for text in ("1", "1.0", ".9")] == ["1", "1.0", "0.9"]


def test_ranges_include_both_ends():
    assert flags.integers("2-4, 8") == [2, 3, 4, 8]


@pytest.mark.parametrize("text", ["", "4-2", "2..5", "-1", "2-" + "9" * 30])
def test_a_wrong_list_is_refused(text):
    with pytest.raises(ValueError, match=r"list"):
        flags.integers(text)


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path):
    (tmp_path / "table.csv").write_text("Tromsø,東京\n1.5,2.5\n3.5,4.25\n", "utf-8")
    command = [sys.executable, "-m", "mvca_dask", "stats", "table.csv"]
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment).decode("cp1252")
    assert "Tromsø" in printed
    assert r"\u6771\u4eac" in printed
