"""Matrices in the quantized schemes of safetensors. Each packer returns a module's tensors, and its true weights."""

from functools import partial

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words_of(codes, bits):
    """One stream of bits along the last dimension, padded to whole words."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % 32))
    return (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def spread(grid, block, shape):
    rows = grid.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return rows[..., : shape[-2], : shape[-1]]


def block_peaks(weights, block):
    padded = torch.nn.functional.pad(weights, (0, -weights.shape[-1] % block[1], 0, -weights.shape[-2] % block[0]))
    return padded.abs().unflatten(-1, (-1, block[1])).amax(-1).unflatten(-2, (-1, block[0])).amax(-2)


def integers(weights, bits, group, symmetric, dtype):
    """Codes, zero points and scales. The zero points are random, so that no order of theirs can be mistaken."""
    block, middle = (1, group if group > 0 else weights.shape[-1]), 1 << (bits - 1)
    scales = (block_peaks(weights, block) / middle).to(dtype)
    zeros = middle + torch.randint(-1, 2, scales.shape) * (not symmetric)
    each_scale, each_zero = (spread(grid, block, weights.shape) for grid in (scales, zeros))
    codes = ((weights / each_scale).round() + each_zero).clamp(0, 2 * middle - 1)
    return codes, zeros, scales, (codes - each_zero) * each_scale


def awq(weights, group):
    codes, zeros, scales, values = integers(weights, 4, group, False, torch.float16)
    codes, zeros = (words_of(each.T.unflatten(-1, (-1, 8))[..., AWQ_ORDER].flatten(-2), 4) for each in (codes, zeros))
    return {"qweight": codes, "qzeros": zeros, "scales": scales.T}, values


def gptq(weights, bits, group, bias=1):
    codes, zeros, scales, values = integers(weights, bits, group, False, torch.float16)
    order = torch.arange(weights.shape[1], dtype=torch.int32) // (group if group > 0 else weights.shape[1])
    parts = {"qweight": words_of(codes, bits).T, "qzeros": words_of(zeros.T - bias, bits), "scales": scales.T}
    return parts | {"g_idx": order}, values


def packed(weights, bits, group, symmetric, dtype=torch.bfloat16):
    codes, zeros, scales, values = integers(weights, bits, group, symmetric, dtype)
    parts = {"weight_packed": words_of(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    return parts | ({} if symmetric else {"weight_zero_point": words_of(zeros.mT, bits).mT}), values


def int8(weights, symmetric):
    codes, zeros, scales, values = integers(weights, 8, -1, symmetric, torch.bfloat16)
    parts = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    return parts | ({} if symmetric else {"weight_zero_point": (zeros - 128).to(torch.int8)}), values


def fp8(weights, block, name="weight_scale", dtype=torch.float32):
    """A size of 0 in `block` is the whole matrix's."""
    block = [size or whole for size, whole in zip(block, weights.shape[-2:], strict=True)]
    scales = block_peaks(weights, block) / 440
    stored = scales.log2().ceil().add(127).to(dtype) if dtype == torch.uint8 else scales.to(dtype)
    each = spread(2 ** (stored.float() - 127) if dtype == torch.uint8 else stored, block, weights.shape)
    codes = (weights / each).to(torch.float8_e4m3fn)
    return {"weight": codes, name: stored.reshape(()) if stored.numel() == 1 else stored}, codes.float() * each


def e2m1(weights, each_scale):
    codes = ((weights / each_scale).abs()[..., None] - E2M1).abs().argmin(-1)
    values = E2M1[codes] * weights.sign() * each_scale
    codes = (codes + 8 * (weights < 0)).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, values


def nvfp4(weights, divides):
    factor = weights.abs().max() / (6 * 440)
    scales = (block_peaks(weights, (1, 16)) / 6 / factor).to(torch.float8_e4m3fn)
    codes, values = e2m1(weights, spread(scales, (1, 16), weights.shape) * factor)
    if divides:
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor.reshape(1)}, values
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.ones(())}, values


def mxfp4(weights):
    exponents = (block_peaks(weights, (1, 32)) / 6).log2().ceil()
    codes, values = e2m1(weights, spread(2**exponents, (1, 32), weights.shape))
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, values


def compressed(form, bits, kind="int", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": kind, **weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def packed_scheme(bits, group, symmetric, dtype=torch.bfloat16):
    layout = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    settings = compressed("pack-quantized", bits, symmetric=symmetric, **layout)
    return settings, partial(packed, bits=bits, group=group, symmetric=symmetric, dtype=dtype)


def gptq_scheme(bits, group, form="gptq"):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": False, "checkpoint_format": form}
    return settings, partial(gptq, bits=bits, group=group, bias=int(form == "gptq"))


def awq_scheme(group):
    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, partial(awq, group=group)


def fp8_scheme(block, dtype):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return settings, partial(fp8, block=block, name="weight_scale_inv", dtype=dtype)


# Each has its quantization_config and its packer.
SCHEMES = {
    "fp8": fp8_scheme([128, 128], torch.bfloat16),
    "fp8-f32": fp8_scheme([128, 128], torch.float32),
    "fp8-e8m0": fp8_scheme([64, 128], torch.uint8),
    "awq": awq_scheme(128),
    "awq-32": awq_scheme(32),
    "gptq": gptq_scheme(4, 128),
    "gptq-v2": gptq_scheme(4, 64, "gptq_v2"),
    "gptq-2": gptq_scheme(2, 32),
    "gptq-3": gptq_scheme(3, 128),
    "gptq-8-row": gptq_scheme(8, -1),
    "packed": packed_scheme(4, 32, True),
    "packed-f16": packed_scheme(4, 32, True, torch.float16),
    "packed-128": packed_scheme(4, 128, True),
    "packed-zeros": packed_scheme(4, 32, False),
    "packed-3-zeros": packed_scheme(3, 64, False),
    "packed-8-row": packed_scheme(8, -1, True),
    "int8": (compressed("int-quantized", 8, strategy="channel"), partial(int8, symmetric=True)),
    "int8-zeros": (compressed("int-quantized", 8, strategy="channel", symmetric=False), partial(int8, symmetric=False)),
    "float-row": (compressed("float-quantized", 8, "float", strategy="channel"), partial(fp8, block=(1, 0))),
    "float-tensor": (compressed("float-quantized", 8, "float", strategy="tensor"), partial(fp8, block=(0, 0))),
    "float-block": (
        compressed("float-quantized", 8, "float", strategy="block", block_structure=[32, 64]),
        partial(fp8, block=(32, 64)),
    ),
    "mxfp8": (
        compressed("mxfp8-quantized", 8, "float", strategy="group", group_size=32),
        partial(fp8, block=(1, 32), dtype=torch.uint8),
    ),
    "mxfp4": (compressed("mxfp4-pack-quantized", 4, "float", strategy="group", group_size=32), mxfp4),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", 4, "float", strategy="tensor_group", group_size=16),
        partial(nvfp4, divides=True),
    ),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, divides=False)),
    "modelopt-fp8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, partial(fp8, block=(0, 0))),
}


def quantize_modules(tensors, pack, is_chosen):
    """Returns the stored tensors, and the same with each matrix unpacked again."""
    stored, unpacked = dict(tensors), dict(tensors)
    for name in filter(is_chosen, tensors):
        parts, unpacked[name] = pack(stored.pop(name))
        for part, tensor in parts.items():  # the name of a stack of experts stands for "weight"
            stored[name.removesuffix("weight") + part if name.endswith("weight") else name + part[6:]] = tensor
    return stored, unpacked
