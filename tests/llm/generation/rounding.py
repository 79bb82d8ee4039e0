"""A real model rounded to 4-bit GPTQ, and read back into floats, without the code under test."""

import json
import shutil

import torch
import transformers as hf
from safetensors.torch import load_file

from tests.quant.formats import written

_SHIFTS = torch.arange(0, 32, 4, dtype=torch.int32)


def rounded(weight, group_size):
    """To the nearest of 16 even steps over each group. No zero point is 0, which this version cannot hold."""
    groups = weight.float().unflatten(1, (-1, group_size))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((high - low) / 15).clamp_(min=1e-4).half()
    zeros = (-low / scales).round_().clamp_(1, 15)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).flatten(1).to(torch.uint8)
    return written.Matrix(4, codes.T, zeros[..., 0].T.int(), scales[..., 0].T.contiguous(), _groups(weight, group_size))


def save_rounded(source, folder, group_size=32):
    """Every projection of the one-file model in `source`."""
    plain = load_file(source / "model.safetensors")
    names = [name.removesuffix(".weight") for name in plain if name.endswith("_proj.weight")]
    layers = {name: rounded(plain.pop(f"{name}.weight"), group_size) for name in names}
    written.save(folder, layers, "gptq", written.settings_of("gptq", 4, group_size), plain, config_in(source))
    return _with_text_files(source, folder)


def save_dequantised(source, folder):
    """The 16-bit model that has the weights of the GPTQ model in `source`, but for their rounding."""
    config = {key: value for key, value in config_in(source).items() if key != "quantization_config"}
    plain = {name: x.bfloat16() for name, x in floats_in(source).items()}
    return _with_text_files(source, written.save(folder, {}, settings={}, plain=plain, config=config))


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def floats_in(folder):
    """Every weight as float32, from one file of floats or of 4-bit GPTQ."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        words, zeros, scales = (tensors.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales"))
        codes = (words[:, None] >> _SHIFTS[:, None] & 15).flatten(0, 1)
        zeros = (zeros[..., None] >> _SHIFTS & 15).flatten(1) + 1
        g_idx = tensors.pop(f"{name}.g_idx", _groups(codes.T, len(codes) // len(scales)))
        tensors[f"{name}.weight"] = written.Matrix(4, codes, zeros, scales, g_idx.long()).weights
    return {name: x.float() for name, x in tensors.items()}


def twin_of(folder):
    settings = {key: value for key, value in config_in(folder).items() if key != "quantization_config"}
    config = hf.AutoConfig.for_model(**settings)
    kind = hf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    twin, loading = kind.from_pretrained(None, config=config, state_dict=floats_in(folder), **options)
    assert not loading["missing_keys"]
    return twin.eval().requires_grad_(False)


def _groups(weight, size):
    return torch.arange(weight.shape[1]) // size


def _with_text_files(source, folder):
    for path in source.iterdir():
        if path.name.startswith(("tokenizer", "special_tokens", "generation_config", "chat_template")):
            shutil.copyfile(path, folder / path.name)
    return folder
