"""A random Flash-Next against transformers, at ten times its indexer's budget, from each form of its files."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
import transformers
from dflash.model import DFlashDraftModel
from flash_next_model import EOS, TEXT, as_mlx, as_published, choosing, random_flash_next, randomize
from harness import DEVICE, Server, run_hearth
from random_models import quantize_as_mlx, save_checkpoint, save_text_only
from reference_models import convert_to_gguf, drafted_rounds, kept_tokens

TOLERANCE = 0.05
PROMPT = np.random.default_rng(0).integers(0, 4000, 300).tolist()
PROMPT[70] = PROMPT[150] = PROMPT[151] = EOS  # after which n-grams start afresh
REPLY_TOKENS = 24

model_of = functools.cache(random_flash_next)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("models")
    config, tensors = as_published(model_of())
    save_checkpoint(made / "published", config, tensors)
    save_text_only(model_of(), made / "saved")
    save_checkpoint(made / "mlx", config, as_mlx(tensors, adds_one=True))
    without_constants = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    save_checkpoint(made / "mlx-vlm", config, as_mlx(without_constants, adds_one=False))
    return made


@functools.cache
def scores_of(path):
    """The tokens of the prompt, in chunks that end inside blocks, and of a reply, each with its log-probabilities."""
    with Server(path, "--no-cache", "--prefill-chunk", 71) as server:
        fields = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 1, "seed": 1}
        found = server.complete(PROMPT, echo=True, logprobs=3, **fields)["choices"][0]["logprobs"]
    best = [max(top.values()) for top in found["top_logprobs"][1:]]
    return found["token_ids"], np.array([found["token_logprobs"][1:], best])


def worst_differences(path, model, length=None, follows_ties=True, **rule):
    """By position. Rounding may decide a near tie either way, so the reference follows where that explains a step."""
    tokens, scores = scores_of(path)[0][:length], scores_of(path)[1][:, : length and length - 1]

    def compare(flipped):
        with choosing(flipped, **rule) as ties:
            expected = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
        theirs = torch.stack([expected[range(len(expected)), tokens[1:]], expected.amax(-1)])
        return np.abs(theirs.numpy() - scores).max(0), ties

    flipped, tried = set(), set()
    worst, ties = compare(flipped)
    while follows_ties and worst.max() >= TOLERANCE and len(tried) < 3 * len(flipped) + 6:
        first = np.argmax(worst >= TOLERANCE)
        suspects = [tie for tie in ties if tie not in tried and tie[0] <= first and worst[tie[0]] > TOLERANCE / 10]
        if not suspects:
            break
        tie = max(suspects, key=lambda each: worst[each[0]] / np.median(worst[max(each[0] - 3, 0) : each[0] + 1]))
        tried.add(tie)
        other_worst, other_ties = compare(flipped | {tie})
        if other_worst[tie[0]] < worst[tie[0]] / 2:
            worst, ties, flipped = other_worst, other_ties, flipped | {tie}
    return worst, len(flipped)


def assert_matches(path):
    worst, flips = worst_differences(path, model_of())
    print(f"\n{path.name} on {DEVICE}: median {np.median(worst):.5f}, max {worst.max():.5f}, {flips} flips")
    assert len(worst) > 10 * TEXT["indexer_budget"]
    assert worst.max() < TOLERANCE


def test_safetensors_match(folder):
    assert model_of()(torch.tensor([PROMPT[:32]])).logits.std() > 2
    assert_matches(folder / "published")
    assert np.array_equal(scores_of(folder / "saved")[1], scores_of(folder / "published")[1])


@pytest.mark.parametrize("dialect", ["mlx", "mlx-vlm"])
def test_both_of_mlxs_dialects_match(folder, dialect):
    assert scores_of(folder / dialect)[0] == scores_of(folder / "published")[0]
    assert np.abs(scores_of(folder / dialect)[1] - scores_of(folder / "published")[1]).max() < 1e-3


def test_a_split_gguf_whose_compress_ratios_are_zeros_matches(folder):
    gguf = pytest.importorskip("gguf")
    convert_to_gguf([[folder / "published", "--outfile", folder / "model.gguf", "--split-max-tensors", 70]])
    first = min(folder.glob("model-00001-of-*.gguf"))
    assert gguf.GGUFReader(first).fields["qwen4exp.attention.compress_ratios"].contents() == [0] * 4
    assert_matches(first)


def test_a_quantized_mlx_folder_matches(tmp_path):
    """Quantized products round their activations too, and that moves many choices, so only the median can be held."""
    model = copy.deepcopy(model_of())
    config, tensors = as_published(model)
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    stored, settings = quantize_as_mlx(as_mlx(floats, adds_one=True), {"mlp.gate": 8, "shared_expert_gate": 8})
    save_checkpoint(tmp_path / "model", config | {"quantization": settings}, stored)
    rounded, original = (
        np.median(worst_differences(tmp_path / "model", each, 100, False)[0]) for each in (model, model_of())
    )
    print(f"\nmedian {rounded:.4f}, and {original:.4f} from the unrounded weights")
    assert 3 * rounded < original


def indexers(trunk):
    return [layer.self_attn.indexer for layer in trunk.layers[2:]]


def dense_attention(trunk):
    for indexer in indexers(trunk):
        indexer.token_budget, indexer.block_topk = 1024, 256


def one_block_more(trunk):
    indexer = indexers(trunk)[1]
    indexer.token_budget, indexer.block_topk = indexer.token_budget + 4, indexer.block_topk + 1


def index_keys_without_their_norm(trunk):
    indexers(trunk)[0].k_layernorm.weight.zero_()


def ngrams_that_never_restart(trunk):
    trunk.layers[1].ple.ple_embedding.eos_token_id = 0


def rounded_multipliers(trunk):
    multipliers = trunk.layers[1].ple.ple_embedding.layer_multipliers
    multipliers.copy_(multipliers.float())


def no_oldest_tap(trunk):
    trunk.layers[1].ple.conv1d.weight[..., 0] = 0


def delta_gated_by_silu(trunk):
    trunk.layers[0].linear_attn.norm.activation = "silu"


def swapped_streams(trunk):
    weight = trunk.layers[0].attn_hyper_connection.block_inject_weight.weight
    weight.copy_(weight[[1, 0, 2, 3]])


FAULTS = [
    dense_attention,
    one_block_more,
    index_keys_without_their_norm,
    ngrams_that_never_restart,
    rounded_multipliers,
    no_oldest_tap,
    delta_gated_by_silu,
    swapped_streams,
]


@pytest.mark.parametrize("plant", FAULTS)
def test_a_fault_in_the_reference_is_caught(folder, plant):
    model = copy.deepcopy(model_of())
    plant(model.model.language_model)
    assert worst_differences(folder / "published", model, 80)[0].max() > 2 * TOLERANCE


def test_ties_go_to_the_earlier_block(tmp_path):
    """With no queries, every block scores 0."""
    model = copy.deepcopy(model_of())
    indexers(model.model.language_model)[0].q_layernorm.weight.fill_(-1)
    save_checkpoint(tmp_path / "model", *as_published(model))
    assert worst_differences(tmp_path / "model", model, 80)[0].max() < TOLERANCE
    assert worst_differences(tmp_path / "model", model, 80, ties_go_to_earlier=False)[0].max() > 4 * TOLERANCE


@pytest.mark.parametrize(
    ("settings", "lost", "cause"),
    [
        ({"indexer_compress_ratio": 8}, "", "blocks of 8"),
        ({"hc_count": 2}, "", "2 residual streams"),
        ({"ple_layer_ids": [1, 2]}, "", "n-grams in 2 layers"),
        ({"heads_per_ngram": 4}, "", "ngram_heads_offsets must be 8 integers"),
        ({}, "shard_10.", "shard_10.weight is missing"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, settings, lost, cause):
    config, tensors = as_published(model_of())
    config["text_config"] |= settings
    save_checkpoint(tmp_path / "model", config, {k: v for k, v in tensors.items() if not lost or lost not in k})
    done = run_hearth("info", tmp_path / "model")
    assert done.returncode and cause in done.stderr


def test_the_table_is_no_part_of_the_weights(folder):
    shown = json.loads(run_hearth("info", folder / "published", "--json").stdout)
    trunk = model_of().model.language_model
    table = trunk.layers[1].ple.ple_embedding.ngram_embedding.weight.nbytes
    assert 0.9 * table < shown["ngram_table_bytes"] <= table
    assert (
        shown["weight_bytes"] == sum(each.nbytes for each in (*trunk.parameters(), model_of().lm_head.weight)) - table
    )


def streams_after_each_layer(trunk, tokens):
    found = []
    hooks = [layer.register_forward_hook(lambda _, __, output: found.append(output)) for layer in trunk.layers]
    trunk(tokens)
    for hook in hooks:
        hook.remove()
    return found


def share_ranked_first(logits, drafts):
    return (logits.amax(-1) - logits[range(len(drafts)), drafts] < TOLERANCE).float().mean()


class Mtp(torch.nn.Module):
    """Transformers has the parts of the layer, and not the whole."""

    def __init__(self, trunk):
        super().__init__()
        width, norm = trunk.config.hidden_size, type(trunk.hyper_connection_mixer.hc_norm)
        self.fc_embedding, self.fc_hidden = (torch.nn.Linear(width, width, bias=False) for _ in range(2))
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(width), norm(4 * width)
        self.layers = torch.nn.ModuleList([copy.deepcopy(trunk.layers[-1])])
        self.hyper_connection_mixer = copy.deepcopy(trunk.hyper_connection_mixer)

    def forward(self, trunk, tokens):
        """Row p predicts token p + 1. Row 0 has no streams before it, and takes zeros."""
        hidden = torch.nn.functional.pad(streams_after_each_layer(trunk, tokens)[-1], (0, 0, 1, -1))
        token = self.fc_embedding(self.pre_fc_norm_embedding(trunk.embed_tokens(tokens)))
        joined = (self.fc_hidden(self.pre_fc_norm_hidden(hidden).unflatten(-1, (4, -1))) + token[:, :, None]).flatten(2)
        count = tokens.shape[1]
        turns = trunk.rotary_emb(joined, torch.arange(count).expand(3, 1, -1))
        mask = torch.ones(1, 1, count, count, dtype=torch.bool).tril()
        return self.hyper_connection_mixer(self.layers[0](joined, turns, mask))


def save_mtp_as_gguf(path, mtp, head_mixer):
    """llama.cpp's converter drops the layer. Published files of it have these names."""
    gguf = pytest.importorskip("gguf")
    mixers = {"attn_hyper_connection": "blk.4.hc_attn", "mlp_hyper_connection": "blk.4.hc_ffn"}
    parts = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
    layer, attention, moe = mtp.layers[0], mtp.layers[0].self_attn, mtp.layers[0].mlp
    index_queries, index_keys = attention.indexer.index_qk_proj.weight.split(4 * 128)
    weights = {
        "nextn.eh_proj": torch.cat([mtp.fc_embedding.weight, mtp.fc_hidden.weight], 1),
        "nextn.enorm": mtp.pre_fc_norm_embedding.weight,
        "nextn.hnorm": mtp.pre_fc_norm_hidden.weight,
        "attn_output": attention.o_proj.weight,
        "indexer.q_proj": index_queries,
        "indexer.k_proj": index_keys,
        "ffn_gate_inp": moe.gate.weight,
        "ffn_gate_inp_shexp": moe.shared_expert_gate.weight,
        "ffn_gate_up_exps": moe.experts.gate_up_proj,
        "ffn_down_exps": moe.experts.down_proj,
        **{f"attn_{x}": getattr(attention, f"{x}_proj").weight for x in "qkv"},
        **{f"attn_{x}_norm": getattr(attention, f"{x}_norm").weight for x in "qk"},
        **{f"indexer.{x}_norm": getattr(attention.indexer, f"{x}_layernorm").weight for x in "qk"},
        **{f"ffn_{x}_shexp": getattr(moe.shared_expert, f"{x}_proj").weight for x in ("gate", "up", "down")},
    }
    weights = {f"blk.4.{name}": weight for name, weight in weights.items()}
    weights |= {f"{head_mixer}_{new}": getattr(mtp.hyper_connection_mixer, old).weight for old, new in parts.items()}
    for module, stem in mixers.items():
        for old, new in (parts | {"block_inject_weight": "inject"}).items():
            weights[f"{stem}_{new}"] = getattr(getattr(layer, module), old).weight
    writer = gguf.GGUFWriter(path, "qwen4exp")
    for name, weight in weights.items():
        writer.add_tensor(f"{name}.weight", (weight + name.endswith("norm")).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_the_mtp_layer(tmp_path):
    model, trunk = model_of(), model_of().model.language_model
    mtp = randomize(Mtp(trunk))
    config, tensors = as_published(model, mtp.state_dict(prefix="mtp."))
    save_checkpoint(tmp_path / "published", config, tensors)
    save_checkpoint(tmp_path / "mlx", config, as_mlx(tensors, adds_one=True))
    save_mtp_as_gguf(tmp_path / "new.gguf", mtp, "blk.4.nextn.hc_head")
    save_mtp_as_gguf(tmp_path / "old.gguf", mtp, "output_hc")
    rounds = drafted_rounds(tmp_path / "published", "mtp", 1, PROMPT[:60])
    with choosing():
        logits = model.lm_head(mtp(trunk, torch.tensor([kept_tokens(PROMPT[:60], rounds)])))[0]
    positions, drafts = zip(*((position, block[1]) for position, block in rounds), strict=True)
    assert share_ranked_first(logits[list(positions)], drafts) > 0.9
    for form, drafter in [("mlx", "mtp"), ("published", tmp_path / "new.gguf"), ("published", tmp_path / "old.gguf")]:
        assert drafted_rounds(tmp_path / form, drafter, 1, PROMPT[:60]) == rounds


def test_dflash_taps_the_mean_of_the_streams(folder, tmp_path):
    model, trunk, block = model_of(), model_of().model.language_model, 4
    config = transformers.Qwen3Config(
        **{key: TEXT[key] for key in ("vocab_size", "hidden_size", "max_position_embeddings", "head_dim")},
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_target_layers=TEXT["num_hidden_layers"],
        block_size=block,
        dflash_config={"mask_token_id": 4, "target_layer_ids": [0, 3]},
    )
    drafter = randomize(DFlashDraftModel(config))
    drafter.save_pretrained(tmp_path / "drafter")
    rounds = drafted_rounds(folder / "published", tmp_path / "drafter", block - 1, PROMPT[:60])[:24]
    with choosing():
        streams = streams_after_each_layer(trunk, torch.tensor([kept_tokens(PROMPT[:60], rounds)]))
    context = torch.cat([streams[tap].unflatten(-1, (4, -1)).mean(2) for tap in drafter.target_layer_ids], -1)
    logits, drafts = [], []
    for position, (anchor, *drafted) in rounds:
        rows = trunk.embed_tokens(torch.tensor([[anchor] + [drafter.mask_token_id] * (block - 1)]))
        rows = drafter(torch.arange(position + block)[None], noise_embedding=rows, target_hidden=context[:, :position])
        logits.append(model.lm_head(rows[0, 1:]))
        drafts += drafted
    assert share_ranked_first(torch.cat(logits), drafts) > 0.9
