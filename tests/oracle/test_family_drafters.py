"""Random drafters on mixtures of experts and on Gemma 4 propose what their references rank first."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers
from dflash.model import DFlashDraftModel, extract_context_feature
from random_models import (
    FAMILIES,
    FULL,
    SHAPE,
    SLIDING,
    in_mlx_form,
    multimodal_checkpoint,
    random_model,
    randomize,
    save_checkpoint,
    save_text_only,
)
from reference_models import convert_to_gguf, drafted_rounds, kept_tokens

PROMPT = np.random.default_rng(0).integers(0, 4000, 90).tolist()
BLOCK = 4


def share_ranked_first(logits, drafts):
    logits = torch.cat(logits)
    return (logits.max(-1).values - logits[range(len(drafts)), drafts] < 0.05).float().mean()


def random_dflash(target, cap=None):
    config = transformers.Qwen3Config(
        **{key: getattr(target.config, key) for key in ("vocab_size", "hidden_size", "max_position_embeddings")},
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_target_layers=target.config.num_hidden_layers,
        block_size=BLOCK,
        final_logit_softcapping=cap,
        dflash_config={"mask_token_id": 4, "target_layer_ids": [0, 2]},
    )
    return randomize(DFlashDraftModel(config))


def block_logits(target, drafter, rounds):
    """Of every row of each round's block, the anchor's too."""
    hidden = target(torch.tensor([kept_tokens(PROMPT, rounds)]), output_hidden_states=True).hidden_states
    context = extract_context_feature(hidden, drafter.target_layer_ids)
    for position, (anchor, *_) in rounds[:24]:
        block = target.get_input_embeddings()(torch.tensor([[anchor] + [drafter.mask_token_id] * (BLOCK - 1)]))
        rows = drafter(torch.arange(position + BLOCK)[None], noise_embedding=block, target_hidden=context[:, :position])
        yield drafter.compute_logits(rows[0], target.lm_head)


def drafts_of(rounds):
    return [token for _, block in rounds[:24] for token in block[1:]]


@pytest.mark.parametrize(("name", "cap"), [("gemma-26B-A4B", 10.0), ("qwen3.5-moe", None)])
def test_dflash(tmp_path, name, cap):
    target = random_model(name)
    drafter = random_dflash(target, cap)
    save_text_only(target, tmp_path / "model")
    drafter.save_pretrained(tmp_path / "drafter")
    rounds = drafted_rounds(tmp_path / "model", tmp_path / "drafter", BLOCK - 1, PROMPT)
    assert share_ranked_first([rows[1:] for rows in block_logits(target, drafter, rounds)], drafts_of(rounds)) > 0.95


@pytest.mark.parametrize("from_anchor", [True, False])
def test_dspark(tmp_path, from_anchor):
    """Its backbone is DFlash's, and its Markov head adds a row of a low-rank table for the token before."""
    target = random_model("qwen3.5-moe")
    drafter = random_dflash(target)
    before, after = torch.randn(2, 4096, 32) * 0.5
    config = drafter.config.to_dict() | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 32}
    config |= config.pop("dflash_config") | ({} if from_anchor else {"sample_from_anchor": False})
    head = {"markov_head.markov_w1.weight": before, "markov_head.markov_w2.weight": after}
    save_text_only(target, tmp_path / "model")
    save_checkpoint(tmp_path / "drafter", config, drafter.state_dict() | head)
    width = BLOCK if from_anchor else BLOCK - 1
    rounds = drafted_rounds(tmp_path / "model", tmp_path / "drafter", width, PROMPT)

    plain = [rows[-width:] for rows in block_logits(target, drafter, rounds)]
    biased = [rows + before[block[:-1]] @ after.T for rows, (_, block) in zip(plain, rounds, strict=False)]
    assert share_ranked_first(biased, drafts_of(rounds)) > 0.95
    assert share_ranked_first(plain, drafts_of(rounds)) < 0.7
    if from_anchor:
        convert_to_gguf(
            [[tmp_path / "drafter", "--target-model-dir", tmp_path / "model", "--outfile", tmp_path / "d.gguf"]]
        )
        assert drafted_rounds(tmp_path / "model", tmp_path / "d.gguf", width, PROMPT) == rounds


def random_assistant(name):
    settings = SHAPE | FAMILIES[name][1] | {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 3}
    settings |= {"layer_types": [SLIDING, SLIDING, FULL], "num_kv_shared_layers": 3, "use_double_wide_mlp": False}
    settings |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(text_config=copy.deepcopy(settings), backbone_hidden_size=128)
    assistant = randomize(transformers.Gemma4AssistantForCausalLM(config))
    for layer in assistant.model.layers:
        layer.layer_scalar.uniform_(0.6, 1.2)
        layer.self_attn.q_norm.weight.mul_(2 * layer.self_attn.head_dim**-0.5)
    return assistant


@pytest.mark.parametrize("name", ["gemma-E2B", "gemma-12B"])
def test_gemmas_assistant(tmp_path, name):
    """The loop is that of transformers' generate(), but over the keys that a window holds before the anchor."""
    target, assistant = random_model(name), random_assistant(name)
    save_text_only(target, tmp_path / "model")
    save_text_only(assistant, tmp_path / "drafter")
    rounds = drafted_rounds(tmp_path / "model", tmp_path / "drafter", BLOCK - 1, PROMPT)

    whole = target.model(torch.tensor([kept_tokens(PROMPT, rounds)]), return_shared_kv_states=True, use_cache=False)
    logits = []
    for position, block in rounds[:24]:
        seen = {FULL: slice(position), SLIDING: slice(position - target.config.sliding_window, position)}
        shared = {kind: tuple(each[:, :, seen[kind]] for each in pair) for kind, pair in whole.shared_kv_states.items()}
        hidden = whole.last_hidden_state[:, position - 1 : position]
        for token in block[:-1]:
            joined = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
            step = assistant(inputs_embeds=joined, position_ids=torch.tensor([[position]]), shared_kv_states=shared)
            hidden = step.last_hidden_state
            logits.append(step.logits[0])
    assert len(set(drafts_of(rounds))) > 30
    assert share_ranked_first(logits, drafts_of(rounds)) > 0.98
    if name == "gemma-E2B":
        convert_to_gguf([[tmp_path / "drafter", "--outfile", tmp_path / "drafter.gguf"]])
        assert drafted_rounds(tmp_path / "model", tmp_path / "drafter.gguf", BLOCK - 1, PROMPT) == rounds


class Mtp(torch.nn.Module):
    """Transformers has the parts of the layer, and not the whole."""

    def __init__(self, trunk):
        super().__init__()
        width = trunk.config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(trunk.layers[-1])])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (copy.deepcopy(trunk.norm) for _ in range(3))

    def forward(self, trunk, tokens):
        """Row p predicts token p + 1. Row 0 has no hidden state before it, and takes zeros."""
        hidden = torch.nn.functional.pad(trunk(tokens).last_hidden_state, (0, 0, 1, -1))
        halves = [self.pre_fc_norm_embedding(trunk.embed_tokens(tokens)), self.pre_fc_norm_hidden(hidden)]
        joined, count = self.fc(torch.cat(halves, -1)), tokens.shape[1]
        turns = trunk.rotary_emb(
            joined, torch.arange(count).expand(*(3, 1) if "3_5" in trunk.config.model_type else (1,), -1)
        )
        return self.norm(self.layers[0](joined, turns, torch.full((1, 1, count, count), -torch.inf).triu(1)))


def with_separate_experts(tensors):
    """As Qwen3.5 stores its MTP layer's, and Qwen3-Next all of them."""
    separate = dict(tensors)
    for stem in re.findall(r"^((?:mtp|model)\.layers.*)\.gate_up_proj", "\n".join(tensors), re.MULTILINE):
        stacks = (*separate.pop(f"{stem}.gate_up_proj").chunk(2, 1), separate.pop(f"{stem}.down_proj"))
        for role, stack in zip(("gate", "up", "down"), stacks, strict=True):
            separate |= {f"{stem}.{i}.{role}_proj.weight": expert for i, expert in enumerate(stack)}
    return separate


@pytest.mark.parametrize("name", ["qwen3.5-moe", "qwen3-next"])
def test_the_mtp_layer_of_a_mixture(tmp_path, name):
    target = random_model(name)
    mtp = randomize(Mtp(target.model))
    config, tensors = multimodal_checkpoint(name, target)
    if "text_config" in config:  # Qwen3-Next's settings do not mention the layer
        config["text_config"]["mtp_num_hidden_layers"] = 1
    tensors |= mtp.state_dict(prefix="mtp.")
    save_checkpoint(tmp_path / "fused", config, tensors)
    save_checkpoint(tmp_path / "separate", config, with_separate_experts(tensors))
    save_checkpoint(tmp_path / "mlx", config, in_mlx_form(tensors, is_qwen=True))
    convert_to_gguf([[tmp_path / "separate", "--outfile", tmp_path / "model.gguf"]])
    for form in ("fused", "separate", "mlx", "model.gguf"):
        rounds = drafted_rounds(tmp_path / form, "mtp", 1, PROMPT)
        logits = target.lm_head(mtp(target.model, torch.tensor([kept_tokens(PROMPT, rounds)])))[0]
        positions, drafts = zip(*((position, block[1]) for position, block in rounds), strict=True)
        assert share_ranked_first([logits[list(positions)]], drafts) > 0.95, form
