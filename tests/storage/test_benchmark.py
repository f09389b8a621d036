import pytest

from tools import bench_storage


@pytest.mark.cpu_backend
def test_the_benchmark_runs_and_its_sizes_stay_within_bounds(tmp_path):
    figures = {figure.name: figure for figure in bench_storage.figures(12_000_000, 64, tmp_path)}
    for start, bound in (("SSD files", 2), ("Incremental save", 0.03)):
        (figure,) = [figure for name, figure in figures.items() if name.startswith(start)]
        assert 0 < figure.value < bound
