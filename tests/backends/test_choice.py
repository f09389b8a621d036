"""Which backend a program gets, and `mx-rec doctor`."""

import pytest

from mx_rec import backends
from mx_rec.backends import formulas
from mx_rec.backends.base import Algorithm
from mx_rec.cli.main import main
from mx_rec.compat import devices
from mx_rec.config.settings import Settings
from mx_rec.log import info_once
from mx_rec.util.initialize import init
from tests.support.accelerator import SECOND_CPU
from tests.support.models import Model, make_table, started_session


@pytest.fixture(autouse=True)
def _no_gpu(device):
    if device != SECOND_CPU:
        pytest.skip("these tests need a process that sees no GPU")


def chosen(name):
    return backends.choose(Settings(backend=name), False, lambda: 0)


def test_auto_takes_this_rank_s_gpu_if_there_is_one(monkeypatch):
    assert chosen("auto").name == "cpu"
    with pytest.raises(RuntimeError, match="sees no GPU"):
        chosen("gpu")
    monkeypatch.setattr(devices, "visible_gpus", lambda: 2)
    monkeypatch.setenv("MPI_LOCALRANKID", "3")
    assert make_table().variable.device == "/device:GPU:1"
    assert chosen("cpu").name == "cpu"


@pytest.mark.parametrize("name", ["GPU:2", "/gpu:2", "/device:GPU:2"])
def test_naming_the_device(name, monkeypatch):
    monkeypatch.setenv("MXREC_DEVICE", name)
    assert chosen("auto").device == "/device:GPU:2"
    assert chosen("cpu").name == "cpu"
    init(device=name.replace("2", "5"))
    assert make_table().variable.device == "/device:GPU:5"


@pytest.mark.parametrize("name", ["", "GPU", "GPU:-1", "/job:ps/device:GPU:0", 0])
def test_a_bad_device_is_refused(name):
    with pytest.raises(ValueError, match="must name a device"):
        init(device=name)


def test_settings_that_contradict_or_mean_nothing(monkeypatch):
    init(backend="cpu", device="GPU:0")
    with pytest.raises(ValueError, match="no meaning with backend='cpu'"):
        make_table()
    monkeypatch.setenv("MXREC_STATIC_SHAPES", "yes")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        chosen("auto")


def test_the_cpu_backend_says_that_it_pads_nothing(caplog):
    info_once.cache_clear()
    init(use_dynamic=False)
    model = Model(send_count=1)
    with started_session() as session:
        model.train(session, [[1, 2, 3]])
    assert model.table.size() == 3
    assert "use_dynamic=False has no effect on the CPU backend" in caplog.text


@pytest.mark.releases
@pytest.mark.parametrize(
    ("arguments", "backend"),
    [([], "cpu"), (["--device", "CPU:1", "--static"], "gpu, on /device:CPU:1, static shapes")],
)
def test_doctor(capsys, arguments, backend):
    assert main(["doctor", *arguments]) == 0
    report = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert report["backend"] == backend
    assert report["launcher"] == "none"
    assert report["GPUs"].startswith("none")
    assert all(report[check].startswith("ok") for check in ("training", "reading", "checkpoint"))


@pytest.mark.releases
@pytest.mark.parametrize("arguments", [[], ["--static"]])
def test_doctor_on_the_card(card, capsys, arguments):
    assert main(["doctor", *arguments]) == 0
    report = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert report["backend"].startswith("ascend, card 0, emulated")
    assert report["card"].startswith("ok")


def test_doctor_finds_a_plug_in_that_runs_nothing(plugin_folder, capsys):
    (plugin_folder / "npu_bridge.py").touch()
    assert main(["doctor"]) == 1
    assert "FAILED: no op ran on the card" in capsys.readouterr().out


def test_doctor_finds_a_device_that_computes_wrongly(monkeypatch, capsys):
    monkeypatch.setitem(formulas.OF, Algorithm.ADAGRAD, lambda g, old, _: [old[0] - g, old[1]])
    assert main(["doctor", "--device", "CPU:1"]) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--backend", "gpu"], "sees no GPU"), (["--device", "GPU:7"], "no GPU:7 among the 0")],
)
def test_doctor_reports_a_device_that_is_not_there(capsys, arguments, cause):
    assert main(["doctor", *arguments]) == 1
    assert cause in capsys.readouterr().out.split("FAILED")[1]
