"""Names, sizes, flags and paths as people write them."""

import pytest
from numpy.testing import assert_array_equal

from mx_rec import environment
from mx_rec.compat import tf
from mx_rec.config import settings
from mx_rec.config.arguments import directory
from mx_rec.saver.checkpoint import open_checkpoint
from mx_rec.util.initialize import init
from tests.support.models import Model, make_table, started_session


def test_any_name_that_the_rule_allows_trains_and_is_restored():
    names = ["_items", "items", "_", ".", "..", "9"]
    models, saver = [Model(make_table(name), "adam") for name in names], tf.train.Saver()
    with started_session() as session:
        for key, model in enumerate(models):
            model.train(session, [[key]])
        expected, path = [model.read(session) for model in models], saver.save(session, "./model")
        session.run(tf.global_variables_initializer())
        saver.restore(session, path)
        assert_array_equal([model.read(session) for model in models], expected)
    assert {name: t.size for name, t in open_checkpoint(path).tables.items()} == dict.fromkeys(
        names, 1
    )


def test_a_size_may_be_a_whole_float():
    init(max_steps=1e3)
    table = make_table(device_vocabulary_size=1e2, host_vocabulary_size=1e6, max_ram_bytes=1e9)
    assert repr((table.capacity(), settings.current().max_steps)) == "(1000000, 1000)"
    for size in (10.5, float("inf"), float("nan"), 1e18):
        with pytest.raises(TypeError, match="max_ram_bytes of table 'other' must be an integer"):
            make_table("other", max_ram_bytes=size)


@pytest.mark.parametrize(("word", "meaning"), [("true", True), ("False", False), (" 1", True)])
def test_a_flag_may_be_a_word(word, meaning, monkeypatch):
    init(use_dynamic_expansion=word)
    monkeypatch.setenv("USE_COMBINE_FAAE", word)
    table = make_table(is_save=word)
    assert (
        table.is_save is table.config.unlimited is environment.flag("USE_COMBINE_FAAE") is meaning
    )


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Model(make_table(tier="ssd", ssd_data_path="~/scratch"))
    started_session().close()
    assert [path.name for path in tmp_path.rglob("*")] == ["home", "scratch"]
    assert directory("output_dir", "~/dumps") == str(tmp_path / "home" / "dumps")
