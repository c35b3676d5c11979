"""Flash-Next with images against transformers: the indexer turns keys on three axes, and n-grams hash image tokens."""

import copy

import pytest
from random_towers import save_as_published, seeing_flash_next
from test_towers import TOLERANCE, difference_from, positions_on_one_axis, text_resumes_after_every_row

seeing = pytest.fixture(seeing_flash_next, scope="module", name="seeing")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, seeing):
    made = tmp_path_factory.mktemp("flash")
    save_as_published(seeing, made / seeing.name)
    return made


def test_images_match(folder, seeing):
    assert difference_from(folder, "", seeing) < TOLERANCE


def ngrams_of_another_token(model):
    def replace(_, arguments):
        return arguments[0].masked_fill(arguments[0] == model.config.image_token_id, 0), *arguments[1:]

    model.model.language_model.layers[1].ple.ple_embedding.register_forward_pre_hook(replace)


@pytest.mark.parametrize("plant", [positions_on_one_axis, text_resumes_after_every_row, ngrams_of_another_token])
def test_a_fault_in_the_reference_is_caught(folder, seeing, plant):
    faulty = copy.deepcopy(seeing)
    plant(faulty.model)
    assert difference_from(folder, "", faulty) > 2 * TOLERANCE
