"""The manual's recipes, with real libraries on installed wheels. Run by `make test-libraries`."""

import shutil

import pytest

from benchmarks.recipes import IN_THE_MANUAL, RECIPES
from hatch_weights._measure.bench import once
from hatch_weights._measure.outputs import difference


@pytest.mark.parametrize("title", IN_THE_MANUAL)
def test_a_stock_library_gives_the_same_result_from_shared_weights(title, tmp_path, cache):
    source, site = RECIPES[title].install(tmp_path)
    on_source, on_folder = RECIPES[title].jobs(source, site, cache)
    wanted, found = once(on_source), once(on_folder)
    assert (wanted.run_error, found.run_error, found.log) == (None, None, [])
    assert difference(found.runs[0], wanted.runs[0]) is None
    (data,) = cache.glob("prepared-2/**/*.data")
    assert found.mapped > data.stat().st_size / 8
    assert found.private < wanted.private
    shutil.rmtree(tmp_path)
