import numpy as np
import pytest

from mx_rec.compat import tf
from tools import bench_reference, bench_storage, bench_top_k, contenders, workload


@pytest.mark.cpu_backend
def test_the_benchmark_runs_and_its_sizes_stay_within_bounds(tmp_path):
    figures = {figure.name: figure for figure in bench_storage.figures(12_000_000, 64, tmp_path)}
    for start, bound in (("SSD files", 2), ("Incremental save", 0.03)):
        (figure,) = [figure for name, figure in figures.items() if name.startswith(start)]
        assert 0 < figure.value < bound


@pytest.mark.cpu_backend
def test_the_benchmark_of_top_k_agrees_with_a_dense_variable():
    figures = bench_top_k.figures(20_000, 16, 10, bench_top_k.TIERS, [5], rounds=1)
    assert [figure.tier for figure in figures] == list(bench_top_k.TIERS)


@pytest.mark.cpu_backend
@pytest.mark.skipif(not tf.VERSION.startswith("2.15."), reason="the benchmark's release is 2.15")
@pytest.mark.parametrize(
    "way, optimizer", list(zip(contenders.Dense.WAYS, ["adagrad", "rowwise_adagrad", "adagrad"]))
)
def test_the_dense_contender_trains_as_numpy_does(way, optimizer, monkeypatch):
    monkeypatch.setattr(contenders, "DENSE_ROWS", 64)
    keys, every = workload.batches(3, (8, 5), universe=100) % 64, np.arange(64)

    def model(embedding, batch):
        return tf.reduce_sum(embedding.bags(batch, way) * bench_reference.direction(4))

    trainer = contenders.Trainer(lambda: contenders.Dense(4), model, optimizer, keys.shape[1:])
    start = trainer.session.run("peer_dense:0").copy()
    expected = bench_reference.Rows(start, optimizer, "float32", contenders.ACCUMULATOR, 0)
    expected.train(every, keys)
    trainer.run(keys)
    expected.check(way, trainer.session.run("peer_dense:0"))
    with pytest.raises(SystemExit, match="did not train as NumPy does"):
        expected.check(way, start)


def test_a_benchmark_on_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="no accelerator GPU:99"):
        contenders.Device("gpu:99")
