"""Kindling's DFlash2 drafter proposes what its authors' package does."""

import pytest
import torch
from dflash.model import DFlash2DraftModel, extract_context_feature
from harness import KINDLING_BF16, KINDLING_MLX, user
from reference_models import convert_to_gguf, drafted_rounds, kept_tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

DRAFTER = KINDLING_MLX.parent / "dflash2"
BLOCK = 8

pytestmark = pytest.mark.skipif(not KINDLING_BF16.exists(), reason=f"{KINDLING_BF16} is absent")


def hearth_rounds(drafter, prompt):
    return drafted_rounds(KINDLING_BF16, drafter, BLOCK - 1, prompt)


def proposal(drafter, target, context, anchor):
    block = torch.tensor([[anchor] + [drafter.mask_token_id] * (BLOCK - 1)])
    positions = torch.arange(context.shape[1] + BLOCK)[None]
    hidden = drafter(positions, noise_embedding=target.get_input_embeddings()(block), target_hidden=context)
    return [anchor, *drafter.propose(hidden[:, 1:], block[:, 0], target.lm_head, 0)[0][0].tolist()]


@pytest.fixture(scope="module")
def prompts():
    """Most of the second one's drafts are wrong."""
    tokenizer = AutoTokenizer.from_pretrained(KINDLING_BF16)
    texts = ("Kindling, count from 3 to 90.", "Kindling, improvise.")
    return [
        tokenizer.apply_chat_template([user(text)], add_generation_prompt=True, return_dict=False) for text in texts
    ]


def test_proposals_are_the_same(prompts):
    target = AutoModelForCausalLM.from_pretrained(KINDLING_BF16, dtype=torch.float32)
    drafter = DFlash2DraftModel.from_pretrained(DRAFTER, dtype=torch.float32)
    for prompt in prompts:
        rounds = hearth_rounds(DRAFTER, prompt)
        hidden = target(torch.tensor([kept_tokens(prompt, rounds)]), output_hidden_states=True).hidden_states
        context = extract_context_feature(hidden, drafter.target_layer_ids)
        for position, block in rounds:
            assert block == proposal(drafter, target, context[:, :position], block[0])


def test_its_gguf_conversion_proposes_the_same(prompts, tmp_path):
    convert_to_gguf([[DRAFTER, "--target-model-dir", KINDLING_BF16, "--outfile", tmp_path / "drafter.gguf"]])
    for prompt in prompts:
        assert hearth_rounds(tmp_path / "drafter.gguf", prompt) == hearth_rounds(DRAFTER, prompt)
