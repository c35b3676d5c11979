"""Flash-Next with images against transformers: the indexer turns keys on three axes, and n-grams hash image tokens."""

import copy

import pytest
from flash_next_model import as_published, choosing, random_flash_next
from random_models import save_checkpoint
from random_towers import TEMPLATE, VOCABULARY, SeeingModel, image_processor_of, tokenizer_with_images
from test_towers import TOLERANCE, difference_from, positions_on_one_axis, text_resumes_after_every_row


@pytest.fixture(scope="module")
def seeing():
    tokenizer = tokenizer_with_images()
    tokenizer.chat_template = TEMPLATE
    model = random_flash_next(VOCABULARY, tokenizer.convert_tokens_to_ids("<|image_pad|>"))
    return SeeingModel("qwen3.5", model, tokenizer, image_processor_of("qwen3.5"), "<|image_pad|>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, seeing):
    made = tmp_path_factory.mktemp("flash") / seeing.name
    save_checkpoint(made, *as_published(seeing.model))
    seeing.tokenizer.save_pretrained(made)
    seeing.image_processor.save_pretrained(made)
    return made.parent


def difference(folder, seeing):
    with choosing():
        worst = difference_from(folder, "", seeing)
    print(f"\nmax {worst:.5f}")
    return worst


def test_images_match(folder, seeing):
    assert difference(folder, seeing) < TOLERANCE


def ngrams_of_another_token(model):
    def replace(_, arguments):
        return arguments[0].masked_fill(arguments[0] == model.config.image_token_id, 0), *arguments[1:]

    model.model.language_model.layers[1].ple.ple_embedding.register_forward_pre_hook(replace)


@pytest.mark.parametrize("plant", [positions_on_one_axis, text_resumes_after_every_row, ngrams_of_another_token])
def test_a_fault_in_the_reference_is_caught(folder, seeing, plant):
    faulty = copy.deepcopy(seeing)
    plant(faulty.model)
    assert difference(folder, faulty) > 2 * TOLERANCE
