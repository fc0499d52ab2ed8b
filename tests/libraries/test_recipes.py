"""The manual's recipes, with real libraries on installed wheels.

Run by `make test-libraries` and `make test-torch`.
"""

import shutil

import pytest

from benchmarks.recipes import IN_THE_MANUAL, RECIPES
from benchmarks.whole_app import measure_app
from hatch_weights._measure.arrays import difference
from hatch_weights._measure.worker import run_once

WITHOUT_TORCH = ("fastembed", "piper-tts")  # The others import it, or need a model that it exports.
TITLES = [
    pytest.param(title, marks=() if title.startswith(WITHOUT_TORCH) else pytest.mark.torch)
    for title in IN_THE_MANUAL
]


@pytest.mark.parametrize("title", TITLES)
def test_a_stock_library_gives_the_same_result_from_shared_weights(title, tmp_path, cache):
    source, site = RECIPES[title].install(tmp_path)
    recipe = RECIPES[title]
    wanted = run_once(recipe.job(cache, source=source))

    def run_and_compare(**how):
        found = run_once(recipe.job(cache, site=site, **how))
        assert (wanted.run_error, found.run_error, found.log) == (None, None, [])
        assert difference(found.runs[0]["result"], wanted.runs[0]["result"]) is None
        return found

    found = run_and_compare()
    # The entry has the packed weights in one file, and the original weights in another.
    largest = max(path.stat().st_size for path in cache.rglob("*.data"))
    assert found.mapped > largest / 8
    assert found.private < wanted.private

    if "genai" not in title:  # It makes its sessions in C++, where `share()` cannot see them.
        # The installed files have external data, and the source has its weights inline.
        for found in (
            run_and_compare(share="default"),
            run_and_compare(share="low", source=source),
        ):
            assert set(found.runs[0]["modes"]) == {"prepared"}
            assert found.private < wanted.private
    shutil.rmtree(tmp_path)


@pytest.mark.torch
def test_an_app_with_piper_onnx_asr_and_rapidocr_gives_the_same_outputs_under_share(tmp_path):
    found, is_identical = measure_app(tmp_path, pages=1)
    assert is_identical
    stock, shared, low = found.rows
    for row in (shared, low):
        prepared = " ".join(each.path for each in row.sessions if each.mode == "prepared")
        assert all(name in prepared for name in ("cori", "encoder", "decoder", "_rec_"))
    assert low.peak < shared.peak < stock.peak
    assert low.private < stock.private / 4
    shutil.rmtree(tmp_path)
