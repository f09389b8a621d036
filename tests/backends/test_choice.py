"""Which backend a program gets, and `mx-rec doctor`."""

import re
from pathlib import Path

import pytest
from tensorflow.python.client.session import BaseSession

from mx_rec import backends
from mx_rec.backends import formulas
from mx_rec.backends.base import Algorithm
from mx_rec.cli import card_checks, card_probe, checkup
from mx_rec.cli.main import main
from mx_rec.compat import devices, session_runs, tf
from mx_rec.config.settings import Settings
from mx_rec.emulator import supported
from mx_rec.log import info_once
from mx_rec.runner import loops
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
    assert backend == "cpu" or re.fullmatch(r"ok: off by at most \S+", report["staged"])


@pytest.mark.parametrize("arguments", [pytest.param([], marks=pytest.mark.releases), ["--static"]])
def test_doctor_on_the_card(card, capsys, arguments, monkeypatch):
    monkeypatch.setattr(card_checks, "MESSAGE_MIB", (1,))
    # As `mx-rec run --emulate` does, and only for this test.
    for name in ("run", "make_callable"):
        monkeypatch.setattr(BaseSession, name, getattr(BaseSession, name))
    monkeypatch.setattr(session_runs, "_wrappers", [])
    loops.install()
    assert main(["doctor", "--wait", "0.02", *arguments]) == 0
    report = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert report["backend"].startswith("ascend, card 0, emulated")
    assert report["card"].startswith("ok")
    page = (Path(__file__).parents[2] / "docs/channels.md").read_text("utf-8")
    listed = re.findall(r"^\| `(\w+)` \|", page.partition("What the doctor checks")[2], re.M)
    assert listed == list(report)[-len(listed) :]
    assert all(report[topic].startswith("ok") for topic in listed)
    assert report["staged"].endswith("4 steps a run") and "in place" in report["shared"]


def card_findings(monkeypatch, *topics):
    chosen = [check for check in card_checks.CHECKS if check.topic in topics]
    monkeypatch.setattr(card_checks, "CHECKS", chosen)
    monkeypatch.setattr(card_checks, "_FUNDAMENTAL", 0)
    with tf.Graph().as_default():
        backend = checkup.Checkup().backend
    return {topic: (is_ok, text) for topic, is_ok, text in card_checks.findings(backend, 0.3)}


def test_doctor_finds_a_card_that_gives_up_early_or_ignores_an_assert(card, monkeypatch):
    monkeypatch.setenv("MXREC_EMULATE_TIMEOUT", "0.05")
    monkeypatch.setattr(tf, "Assert", lambda condition, data: tf.group(condition))
    found = card_findings(monkeypatch, "outfeed", "timeout", "end", "assert")
    assert [is_ok for is_ok, _ in found.values()] == [False, False, True, False]
    assert found["timeout"][1].startswith("The emulated card waited 0.05 s for a message")
    assert "a false Assert did not fail the run" in found["assert"][1]


def test_doctor_does_not_wait_for_ever_on_a_card_that_is_stuck(card, monkeypatch):
    monkeypatch.setattr(card_probe, "DEADLINE_S", 0.5)
    monkeypatch.setattr(card_probe.Probe, "send", lambda *arguments: None)
    found = card_findings(monkeypatch, "clearing", "end")
    assert list(found) == ["clearing"] and "did not end in 0.5 s" in found["clearing"][1]


def test_doctor_names_an_op_that_the_card_lacks(card, monkeypatch):
    has = supported.is_stock_and_numeric
    monkeypatch.setattr(supported, "is_stock_and_numeric", lambda op: op != "Greater" and has(op))
    is_ok, text = card_findings(monkeypatch, "ops")["ops"]
    assert not is_ok and "Greater" in text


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
