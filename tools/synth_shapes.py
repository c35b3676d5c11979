"""The settings and tensors of each family's GGUF files, for synth_gguf.py. Shapes are named as in config.json."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from synth_types import Type

DELTA_HEAD_SIZE = 128
STREAMS, INDEX_HEADS, INDEX_HEAD_SIZE = 4, 4, 128
NGRAM_HEADS, NGRAM_LAYER = 16, 1

Setting = int | float | list[int] | list[bool]


class Spec(NamedTuple):
    """`fill` is a type, for random weights of variance gain^2 / columns; or the value of all, or of each."""

    dimensions: tuple[int, ...]
    fill: Type | float | list[float]
    gain: float = 1


def network(suffix: str, kind: Type, hidden: int, width: int, *experts: int) -> dict[str, Spec]:
    return {
        f"ffn_gate{suffix}.weight": Spec((*experts, width, hidden), kind),
        f"ffn_up{suffix}.weight": Spec((*experts, width, hidden), kind),
        f"ffn_down{suffix}.weight": Spec((*experts, hidden, width), kind),
    }


def norms(width: int, *names: str) -> dict[str, Spec]:
    return {f"{name}.weight": Spec((width,), 1.0) for name in names}


def head_type(kind: Type) -> Type:
    return Type.Q6_K if kind == Type.Q4_K else kind


@dataclass(frozen=True)
class Qwen:
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int = 0
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    linear_num_value_heads: int = 32
    tie_word_embeddings: bool = False
    linear_num_key_heads: int = 16
    head_dim: int = 256
    vocab_size: int = 248320
    max_position_embeddings: int = 262144
    num_experts: int = 0
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 0
    mtp: bool = False

    @property
    def architecture(self) -> str:
        return "qwen35moe" if self.num_experts else "qwen35"

    def settings(self) -> dict[str, Setting]:
        dense: dict[str, Setting] = {"feed_forward_length": self.intermediate_size}
        experts: dict[str, Setting] = {
            "expert_count": self.num_experts,
            "expert_used_count": self.num_experts_per_tok,
            "expert_feed_forward_length": self.moe_intermediate_size,
            "expert_shared_feed_forward_length": self.moe_intermediate_size,
        }
        return {
            "block_count": self.num_hidden_layers + self.mtp,
            "nextn_predict_layers": int(self.mtp),
            "full_attention_interval": 4,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.freq_base": 1e7,
            "attention.head_count_kv": self.num_key_value_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "ssm.conv_kernel": 4,
            "ssm.state_size": DELTA_HEAD_SIZE,
            "ssm.group_count": self.linear_num_key_heads,
            "ssm.time_step_rank": self.linear_num_value_heads,
            "ssm.inner_size": DELTA_HEAD_SIZE * self.linear_num_value_heads,
            **(experts if self.num_experts else dense),
        }

    def attention(self, kind: Type) -> dict[str, Spec]:
        hidden, head = self.hidden_size, self.head_dim
        queries, keys = self.num_attention_heads * head, self.num_key_value_heads * head
        return {
            "attn_q.weight": Spec((2 * queries, hidden), kind),
            "attn_k.weight": Spec((keys, hidden), kind),
            "attn_v.weight": Spec((keys, hidden), kind),
            "attn_output.weight": Spec((hidden, queries), kind),
            **norms(head, "attn_q_norm", "attn_k_norm"),
        }

    def delta(self, kind: Type) -> dict[str, Spec]:
        hidden, heads = self.hidden_size, self.linear_num_value_heads
        inner, channels = heads * DELTA_HEAD_SIZE, (heads + 2 * self.linear_num_key_heads) * DELTA_HEAD_SIZE
        return {
            "ssm_a": Spec((heads,), -1.0),
            "ssm_dt.bias": Spec((heads,), -4.0),
            "attn_qkv.weight": Spec((channels, hidden), kind),
            "attn_gate.weight": Spec((inner, hidden), kind),
            "ssm_out.weight": Spec((hidden, inner), kind),
            "ssm_alpha.weight": Spec((heads, hidden), kind),
            "ssm_beta.weight": Spec((heads, hidden), kind),
            "ssm_conv1d.weight": Spec((channels, 4), Type.F32),
            **norms(DELTA_HEAD_SIZE, "ssm_norm"),
        }

    def feed_forward(self, kind: Type) -> dict[str, Spec]:
        hidden = self.hidden_size
        if not self.num_experts:
            return network("", kind, hidden, self.intermediate_size)
        return {
            **network("_exps", kind, hidden, self.moe_intermediate_size, self.num_experts),
            **network("_shexp", kind, hidden, self.moe_intermediate_size),
            "ffn_gate_inp.weight": Spec((self.num_experts, hidden), Type.F32),
            "ffn_gate_inp_shexp.weight": Spec((hidden,), Type.F32),
        }

    def tensors(self, kind: Type) -> dict[str, Spec]:
        hidden, layers = self.hidden_size, self.num_hidden_layers
        output = Spec((self.vocab_size, hidden), head_type(kind))
        specs = {"token_embd.weight": output, **norms(hidden, "output_norm")}
        if not self.tie_word_embeddings:
            # Left alone, random layers pull all tokens one way, and the routers with them.
            gain = (hidden * layers) ** 0.5 if self.num_experts else 1
            specs |= {"token_embd.weight": Spec(output.dimensions, kind, gain), "output.weight": output}
        for i in range(layers + self.mtp):
            layer = norms(hidden, "attn_norm", "post_attention_norm")
            layer |= self.attention(kind) if i % 4 == 3 or i == layers else self.delta(kind)
            layer |= self.feed_forward(kind)
            if i == layers:
                layer["nextn.eh_proj.weight"] = Spec((hidden, 2 * hidden), kind)
                layer |= norms(hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
            specs |= {f"blk.{i}.{name}": spec for name, spec in layer.items()}
        return specs


@dataclass(frozen=True)
class FlashNext(Qwen):
    hc_lowrank: int = 320
    indexer_budget: int = 2048
    ngram_vocab_size_base: int = 20_000_000

    @property
    def architecture(self) -> str:
        return "qwen4exp"

    def settings(self) -> dict[str, Setting]:
        rows = self.ngram_vocab_size_base
        return super().settings() | {
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": self.hc_lowrank,
            "attention.indexer.head_count": INDEX_HEADS,
            "attention.indexer.key_length": INDEX_HEAD_SIZE,
            "attention.indexer.top_k": self.indexer_budget,
            "attention.compress_ratios": [4 * (i % 4 == 3) for i in range(self.num_hidden_layers + self.mtp)],
            "embedding_length_per_layer_input": self.hidden_size // NGRAM_HEADS,
            "ple.layers": [NGRAM_LAYER],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": NGRAM_HEADS // 2,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 0,
            "ple.layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
            "ple.head_offsets": [head * rows for head in range(NGRAM_HEADS)],
            "ple.head_vocab_sizes": [rows - 2 * head - 1 for head in range(NGRAM_HEADS)],
        }

    def mixer(self, stem: str, kind: Type, injects: bool = True) -> dict[str, Spec]:
        wide, rank = STREAMS * self.hidden_size, self.hc_lowrank
        specs = {f"{stem}_down.weight": Spec((rank, wide), kind), f"{stem}_up.weight": Spec((wide, rank), kind)}
        return (
            specs
            | norms(wide, f"{stem}_norm")
            | ({f"{stem}_inject.weight": Spec((STREAMS, wide), kind)} if injects else {})
        )

    def attention(self, kind: Type) -> dict[str, Spec]:
        return super().attention(kind) | {
            "indexer.q_proj.weight": Spec((INDEX_HEADS * INDEX_HEAD_SIZE, self.hidden_size), kind),
            "indexer.k_proj.weight": Spec((INDEX_HEAD_SIZE, self.hidden_size), kind),
            **norms(INDEX_HEAD_SIZE, "indexer.q_norm", "indexer.k_norm"),
        }

    def tensors(self, kind: Type) -> dict[str, Spec]:
        """As in the published mix, Q2_0 is for the routed experts alone, and the mixers are then BF16."""
        hidden, wide, layers = self.hidden_size, STREAMS * self.hidden_size, self.num_hidden_layers
        dense, mixers = (Type.Q4_K, Type.BF16) if kind == Type.Q2_0 else (kind, kind)
        replaced = ("attn_norm.weight", "post_attention_norm.weight", "nextn.shared_head_norm.weight")
        specs = {
            name: spec._replace(fill=kind) if "_exps" in name else spec
            for name, spec in super().tensors(dense).items()
            if name.split(".", 2)[-1] not in replaced and name != "output_norm.weight"
        }
        specs |= self.mixer("output_hc", mixers, injects=False)
        for i in range(layers + self.mtp):
            specs |= self.mixer(f"blk.{i}.hc_attn", mixers) | self.mixer(f"blk.{i}.hc_ffn", mixers)
        if self.mtp:
            specs |= norms(wide, f"blk.{layers}.nextn.hnorm")
            specs |= self.mixer(f"blk.{layers}.nextn.hc_head", mixers, injects=False)
        stem, width = f"blk.{NGRAM_LAYER}.ple", hidden // NGRAM_HEADS
        return specs | {
            f"{stem}_key.weight": Spec((wide, hidden), dense),
            f"{stem}_value.weight": Spec((hidden, hidden), dense),
            f"{stem}_conv1d.weight": Spec((wide, 4), Type.F32),
            **norms(wide, f"{stem}_norm_key", f"{stem}_norm_query", f"{stem}_norm_conv"),
            "per_layer_token_embd.weight": Spec(
                (NGRAM_HEADS * self.ngram_vocab_size_base, width), Type.IQ4_NL, width**0.5
            ),
        }


@dataclass(frozen=True)
class Gemma:
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    num_global_key_value_heads: int = 0  # where it is given, those layers' keys serve as their values too
    sliding_window: int = 1024
    full_attention_interval: int = 6
    hidden_size_per_layer_input: int = 0
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False
    head_dim: int = 256
    global_head_dim: int = 512
    vocab_size: int = 262144
    max_position_embeddings: int = 262144
    num_experts: int = 0
    top_k_experts: int = 8
    moe_intermediate_size: int = 0

    architecture = "gemma4"

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.full_attention_interval != 0

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def kv_heads(self, layer: int) -> int:
        own = 0 if self.slides(layer) else self.num_global_key_value_heads
        return own or self.num_key_value_heads

    def ffn_size(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and self.shares_kv(layer) else 1)

    def settings(self) -> dict[str, Setting]:
        layers = range(self.num_hidden_layers)
        head_keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return {
            "block_count": self.num_hidden_layers,
            "feed_forward_length": [self.ffn_size(i) for i in layers],
            "attention.head_count_kv": [self.kv_heads(i) for i in layers],
            "attention.sliding_window_pattern": [self.slides(i) for i in layers],
            "attention.sliding_window": self.sliding_window,
            "attention.shared_kv_layers": self.num_kv_shared_layers,
            **dict.fromkeys(head_keys, self.global_head_dim),
            **{f"{key}_swa": self.head_dim for key in head_keys},
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e4,
            "embedding_length_per_layer_input": self.hidden_size_per_layer_input,
            "final_logit_softcapping": 30.0,
            "expert_count": self.num_experts,
            "expert_used_count": self.top_k_experts if self.num_experts else 0,
            "expert_feed_forward_length": self.moe_intermediate_size,
        }

    def attention(self, layer: int, kind: Type) -> dict[str, Spec]:
        hidden, head = self.hidden_size, self.head_dim if self.slides(layer) else self.global_head_dim
        keys = Spec((self.kv_heads(layer) * head, hidden), kind)
        specs = {
            "attn_q.weight": Spec((self.num_attention_heads * head, hidden), kind),
            "attn_output.weight": Spec((hidden, self.num_attention_heads * head), kind),
            "attn_q_norm.weight": Spec((head,), head**-0.5),  # Gemma's attention has no scale of its own
        }
        if not self.shares_kv(layer):
            specs |= {"attn_k.weight": keys, **norms(head, "attn_k_norm")}
            if self.slides(layer) or not self.num_global_key_value_heads:
                specs["attn_v.weight"] = keys
        return specs

    def experts(self, kind: Type) -> dict[str, Spec]:
        hidden, count, width = self.hidden_size, self.num_experts, self.moe_intermediate_size
        return {
            "ffn_gate_inp.weight": Spec((count, hidden), Type.F32),
            "ffn_gate_inp.scale": Spec((hidden,), hidden**0.5),
            "ffn_gate_up_exps.weight": Spec((count, 2 * width, hidden), kind),
            "ffn_down_exps.weight": Spec((count, hidden, width), kind),
            "ffn_down_exps.scale": Spec((count,), 1.0),
            **norms(hidden, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"),
        }

    def tensors(self, kind: Type) -> dict[str, Spec]:
        hidden, layers, width = self.hidden_size, self.num_hidden_layers, self.hidden_size_per_layer_input
        turning = self.global_head_dim // 8
        specs = {
            "token_embd.weight": Spec((self.vocab_size, hidden), head_type(kind)),
            "output_norm.weight": Spec((hidden,), Type.F32, hidden**0.5),  # or the tied head would repeat each token
            "rope_freqs.weight": Spec((4 * turning,), [1.0] * turning + [1e30] * 3 * turning),
        }
        if width:
            specs["per_layer_token_embd.weight"] = Spec((self.vocab_size, layers * width), kind)
            specs["per_layer_model_proj.weight"] = Spec((layers * width, hidden), kind)
            specs |= norms(width, "per_layer_proj_norm")
        quiet = Spec((hidden,), (8 * layers) ** -0.5)  # so that a token is not drowned, and the routers spread tokens
        for i in range(layers):
            layer = {"post_attention_norm.weight": quiet, "post_ffw_norm.weight": quiet}
            layer |= norms(hidden, "attn_norm", "ffn_norm") | norms(1, "layer_output_scale")
            layer |= self.attention(i, kind) | network("", kind, hidden, self.ffn_size(i))
            if self.num_experts:
                layer |= self.experts(kind)
            if width:
                layer["inp_gate.weight"] = Spec((width, hidden), kind)
                layer |= {"proj.weight": Spec((hidden, width), kind), "post_norm.weight": quiet}
            specs |= {f"blk.{i}.{name}": spec for name, spec in layer.items()}
        return specs


Shape = Qwen | Gemma

SHAPES: dict[str, Shape] = {
    "0.8B": Qwen(24, 1024, 3584, 8, 2, 16, tie_word_embeddings=True),
    "4B": Qwen(32, 2560, 9216, 16, 4, 32, tie_word_embeddings=True),
    "9B": Qwen(32, 4096, 12288, 16, 4, 32),
    "27B": Qwen(64, 5120, 17408, 24, 4, 48),
    "35B-A3B": Qwen(40, 2048, 0, 16, 2, 32, num_experts=256, moe_intermediate_size=512),
    "122B-A10B": Qwen(48, 3072, 0, 32, 2, 64, num_experts=256, moe_intermediate_size=1024),
    "Flash-Next": FlashNext(48, 2560, 0, 24, 2, 48, num_experts=512, num_experts_per_tok=10, moe_intermediate_size=640),
    "gemma-E2B": Gemma(35, 1536, 6144, 8, 1, 0, 512, 5, 256, 20, use_double_wide_mlp=True),
    "gemma-E4B": Gemma(42, 2560, 10240, 8, 2, 0, 512, 6, 256, 18),
    "gemma-26B-A4B": Gemma(30, 2816, 2112, 16, 8, 2, num_experts=128, moe_intermediate_size=704),
    "gemma-31B": Gemma(60, 5376, 21504, 32, 16, 4),
    "small-moe": Qwen(8, 1024, 0, 8, 2, 16, vocab_size=32768, num_experts=64, moe_intermediate_size=512),
    "small-flash": FlashNext(
        4, 512, 0, 4, 2, 16, vocab_size=32768, num_experts=16, moe_intermediate_size=128, ngram_vocab_size_base=1000
    ),
    "small-gemma": Gemma(12, 1024, 4096, 8, 4, 1, vocab_size=32768),
}


def read_shape(path: Path) -> Shape:
    whole = json.loads(path.read_text())
    settings = {"tie_word_embeddings": whole.get("tie_word_embeddings", False)} | whole.get("text_config", whole)
    if "layer_types" in settings:
        settings["full_attention_interval"] = settings["layer_types"].index("full_attention") + 1
    kind = whole.get("model_type", "")
    family = Gemma if kind.startswith("gemma4") else FlashNext if kind.startswith("qwen4_exp") else Qwen
    return family(**{name: value for name, value in settings.items() if name in family.__dataclass_fields__ and value})


def find_shape(name: str) -> Shape:
    """An argument's type: a named shape, or the path of a config.json."""
    if name not in SHAPES and not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name} is neither a file nor one of {', '.join(SHAPES)}")
    return SHAPES.get(name) or read_shape(Path(name))
