"""The portable kernels' own tests, for the kernels that only Metal has, and for those that Kindling has no use for."""

import pytest
from stand_in import run


@pytest.mark.parametrize("kernels", ["tensor", "matrix"])
@pytest.mark.parametrize("program", ["test_portable_matmul", "test_portable_moe"])
def test_products_are_right_with_equal_bits_for_any_rows(program, kernels):
    result = run(program, HEARTH_TEST_METAL=kernels, HEARTH_TEST_KERNELS="matrix")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("program", ["test_image_ops", "test_index"])
def test_the_ops_of_images_and_the_indexer_give_the_right_answers(program):
    result = run(program, HEARTH_TEST_DEVICE="metal", HEARTH_TEST_KERNELS="matrix")
    assert result.returncode == 0, result.stdout + result.stderr
