"""What a rank makes of its launcher's environment, and what it tells Huawei's plug-in."""

import json
import os
from pathlib import Path

import pytest

from mx_rec import mode, util
from mx_rec.backends import npu
from mx_rec.distributed import cards
from mx_rec.util.initialize import init
from tests.support.models import make_table

TOLD = ("ASCEND_DEVICE_ID", "DEVICE_ID", "RANK_ID", "RANK_SIZE", "JOB_ID")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Starts from one with no launcher in it, and gives a function that adds to it."""
    launchers = ("OMPI_", "PMI", "MPI_", "SLURM_", "CM_", "ASCEND_", "RANK_", "DEVICE_", "JOB_ID")
    clean = {name: text for name, text in os.environ.items() if not name.startswith(launchers)}
    monkeypatch.setattr(os, "environ", clean)
    monkeypatch.setattr(cards, "_changed", {})
    monkeypatch.setattr(cards, "_DEVICE_FILES", Path("dev"))
    return lambda text: clean.update(pair.split("=") for pair in text.split())


def mpi_rank(rank, size, local, local_size):
    values = zip(("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"), (rank, size, local, local_size))
    return " ".join(f"OMPI_COMM_WORLD_{name}={value}" for name, value in values)


def write_table(*servers):
    """Each server is its cards, in the order of the ranks."""
    ranks = iter(range(99))
    listed = [
        {"device": [{"device_id": str(card), "rank_id": str(next(ranks))} for card in server]}
        for server in servers
    ]
    Path("ranks.json").write_text(json.dumps({"server_list": listed}))
    return " RANK_TABLE_FILE=ranks.json"


def told():
    return [os.environ.get(name) for name in TOLD]


def place():
    getters = (util.get_rank_id, util.get_rank_size, util.get_device_id, util.get_local_rank_size)
    return [get() for get in getters]


@pytest.mark.parametrize(
    ("more", "card", "size"),
    [
        ("", "1", "8"),
        ("ASCEND_DEVICE_ID=0 DEVICE_ID=0 RANK_ID=0 RANK_SIZE=1", "1", "8"),
        ("ASCEND_DEVICE_ID=6", "6", "8"),
        (f"ASCEND_DEVICE_ID=6 {mode.REC_SDK_VARIABLE}=1", "1", "8"),
        ("ASCEND_DEVICE_ID=6 RANK_TABLE_FILE=ranks.json", "5", "8"),
        ("RANK_TABLE_FILE=ranks.json ASCEND_RT_VISIBLE_DEVICES=2,3,5,7", "2", "8"),
        ("CM_WORKER_SIZE=8 CM_CHIEF_DEVICE=2 RANK_SIZE=8", "3", None),
    ],
)
def test_init_tells_the_plug_in_this_ranks_place(environment, more, card, size):
    write_table([0, 1, 2, 3], [7, 5, 3, 2])
    environment(f"{mpi_rank(5, 8, 1, 4)} JOB_ID=mine {more}")
    assert util.get_device_id() == int(card)
    for _ in range(2):
        init()
        assert told() == [card, card, "5", size, "mine"]
        assert util.get_device_id() == int(card)


@pytest.mark.parametrize(("plugin", "card"), [("npu_bridge", 3), (None, 0)])
def test_only_ranks_with_no_plug_in_may_share_device_0(environment, monkeypatch, plugin, card):
    monkeypatch.setattr(npu, "installed", lambda: plugin)
    environment(mpi_rank(3, 8, 3, 8) + " DEVICE_ID=0")
    assert util.get_device_id() == card


def test_ranks_that_are_not_told_their_number_do_not_train_alone(environment):
    environment("PMI_PORT=host:1 PMI_ID=0 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=8")
    with pytest.raises(ValueError, match=r"8 processes.*-pmi-port"):
        init()
    environment("PMI_SIZE=1")
    init()
    assert util.get_rank_size() == 1


def test_one_process_keeps_its_card_and_needs_no_init(environment):
    environment("ASCEND_DEVICE_ID=3")
    make_table()
    assert told() == ["3", "3", "0", "1", "1"]


def test_what_init_wrote_is_not_taken_for_the_users_choice(environment):
    environment(write_table([4]))
    init()
    assert told()[0] == "4"
    del os.environ["RANK_TABLE_FILE"]
    init()
    assert told()[0] == "0"


def test_a_container_counts_its_cards_from_zero(environment):
    Path("dev").mkdir()
    for name in ("davinci4", "davinci10", "davinci6", "davinci_manager"):
        Path("dev", name).touch()
    environment(mpi_rank(1, 2, 1, 2) + write_table([4, 10]))
    assert util.get_device_id() == 2
    write_table([4, 5])
    with pytest.raises(ValueError, match=r"card 5.*only \[4, 6, 10\]"):
        util.get_device_id()
    del os.environ["RANK_TABLE_FILE"]
    environment("CM_WORKER_SIZE=2 CM_CHIEF_DEVICE=2")
    assert util.get_device_id() == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_rank_list_of_newer_chips(environment, encoding):
    entries = [{"rank_id": 1, "device_id": 3}, {"rank_id": 0, "device_id": 2}]
    Path("ranks.json").write_text(json.dumps({"rank_list": entries}), encoding)
    environment(mpi_rank(1, 2, 1, 2) + " RANK_TABLE_FILE=ranks.json")
    assert util.get_device_id() == 3


def one_server(*pairs):
    devices = [{"rank_id": rank, "device_id": card} for rank, card in pairs]
    return json.dumps({"server_list": [{"device": devices}]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "line 1 column 1"),
        ("[" * 10**5, "recursion"),
        ("[]", '"server_list" is missing'),
        ('{"server_list": [{"device": []}]}', '"device" is missing or empty'),
        (one_server(("0", "0"), ("one", "1")), '"rank_id" is "one"'),
        (one_server((0, 0), (1, -1)), '"device_id" is -1'),
        (one_server((0, 0), (0, 1)), "rank 0 twice"),
        (one_server((0, 1), (1, 1)), "card 1 of one server to two ranks"),
        (one_server((0, 0)), "no card for rank 1 of 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_rank_table_is_named(environment, caplog, text, message):
    if text is not None:
        Path("ranks.json").write_text(text)
    environment(mpi_rank(0, 2, 0, 2) + " RANK_TABLE_FILE=ranks.json")
    with pytest.raises(ValueError, match=f"RANK_TABLE_FILE.*{message}"):
        init(backend="ascend")
    assert told() == [None] * 5
    init(backend="cpu")
    assert "No card is used here" in caplog.text


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK_TABLE_FILE=ranks.json CM_WORKER_SIZE=1", "both are set"),
        ("CM_WORKER_SIZE=8", "is 8, and the launcher started 1"),
        ("RANK_TABLE_FILE=ranks.json RANK_ID=1 RANK_SIZE=2", "no MPI launcher"),
        ("PMI_RANK=1 PMI_SIZE=2", "every rank would take card 0"),
    ],
)
def test_settings_that_contradict_the_launcher_are_refused(environment, variables, message):
    write_table([0, 1])
    environment(variables)
    with pytest.raises(ValueError, match=message):
        init(backend="ascend")


SRUN = (
    "SLURM_NTASKS=11 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=11 SLURM_PROCID=9 SLURM_LOCALID=1 "
    "SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3 "
)
BATCH_SCRIPT = "SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_TASKS_PER_NODE=8 "


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN + "PMI_RANK=9 PMI_SIZE=11", [9, 11, 1, 3]),
        (SRUN + "PMIX_RANK=9", [9, 11, 1, 3]),
        (SRUN + "PMIX_RANK=6 SLURM_PROCID=6 SLURM_NODEID=1 SLURM_LOCALID=2", [6, 11, 2, 4]),
        (SRUN + "PMI_SIZE=1", [0, 1, 0, 1]),
        (SRUN + "PMI_RANK=7 PMI_SIZE=11 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=5", [7, 11, 2, 5]),
        (BATCH_SCRIPT, [0, 1, 0, 1]),
        (BATCH_SCRIPT + "SLURM_STEP_ID=4294967290", [0, 1, 0, 1]),
        (BATCH_SCRIPT + "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", [0, 1, 0, 1]),
        (BATCH_SCRIPT + mpi_rank(3, 8, 3, 8), [3, 8, 3, 8]),
    ],
)
def test_a_rank_knows_its_place_under_slurm(environment, variables, expected):
    environment(variables)
    init()
    assert place() == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (SRUN, "11 tasks with no PMI"),
        (SRUN + "SLURM_PROCID=0", "11 tasks with no PMI"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "2 tasks with no PMI"),
        (SRUN + "PMIX_RANK=9 SLURM_LOCALID=", "SLURM_LOCALID is not set"),
        (SRUN + "PMIX_RANK=9 SLURM_STEP_TASKS_PER_NODE=many", "PER_NODE is 'many'"),
    ],
)
def test_a_slurm_job_that_cannot_be_placed_is_refused(environment, variables, message):
    environment(variables)
    with pytest.raises(ValueError, match=message):
        init()
        util.get_local_rank_size()


def test_the_plug_in_is_not_asked_about_a_cpu_job(environment, monkeypatch):
    monkeypatch.setattr(npu, "installed", lambda: "npu_bridge")
    environment("PMI_RANK=1 PMI_SIZE=2")
    init(backend="cpu")
    with pytest.raises(ValueError, match="card 0"):
        init()
