import pytest

from tools import bench_storage, bench_top_k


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
