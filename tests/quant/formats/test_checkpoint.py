"""Whole checkpoints: finding their files, reading their configs, and refusing the damaged and the foreign."""

import json
import pickle
import re
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import save_file

from tests.quant.formats import written
from tests.quant.formats.written import FORMATS, edit, matrix, save, settings_of, shard, write_json
from warpwave.quant.formats.checkpoint import Checkpoint
from warpwave.quant.formats.folder import Folder

pytestmark = pytest.mark.filterwarnings("error")
UP, DOWN = "model.layers.0.up", "model.layers.0.down"
NORM = {"model.norm.weight": torch.arange(4).bfloat16()}


def pair(**options):
    return {UP: matrix(64, 128, **options), DOWN: matrix(128, 64, **options)}


def assert_reads(source, layers, device="cpu"):
    checkpoint = Checkpoint(source)
    assert checkpoint.layers.keys() == layers.keys()
    for name, made in layers.items():
        assert checkpoint.layers[name][:3] == (made.bits, *made.codes.shape)
        layer = checkpoint.linear(name, device)
        assert layer.qweight.device.type == device
        assert torch.equal(layer.dequantize().cpu(), made.weights)
        if layer.groups is None:
            assert checkpoint.layers[name].nbytes == layer.qweight.nbytes + layer.pairs.nbytes
    return checkpoint


def refused(source, error, *parts):
    with pytest.raises(error, match=".*".join(map(re.escape, parts))):
        Checkpoint(source)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("size", "sym"), [(32, False), (48, True), (-1, False)])
def test_each_format_loads(tmp_path, format, size, sym, device):
    layers = pair(group_size=size, sym=sym)
    checkpoint = assert_reads(save(tmp_path, layers, format, settings_of(format, 4, size, sym), NORM), layers, device)
    assert {layer.group_size for layer in checkpoint.layers.values()} == {size}
    assert checkpoint.plain == list(NORM)
    norm = checkpoint.tensor("model.norm.weight", device, torch.float16)
    assert (norm.dtype, norm.device.type, norm.tolist()) == (torch.float16, device, [0, 1, 2, 3])


@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize("order", ["shuffled", "uneven"])
def test_the_order_comes_from_the_tensors_and_not_from_the_flag(tmp_path, format, order):
    layers = pair(order=order)
    assert_reads(save(tmp_path, layers, format), layers)


@pytest.mark.parametrize(
    ("format", "bits"), [("gptq", 2), ("gptq", 3), ("gptq", 4), ("gptq", 8), ("awq", 4), ("compressed-tensors", 8)]
)
def test_with_no_config_the_shapes_tell_all(tmp_path, format, bits):
    layers = {UP: matrix(192, 256, bits, 128), DOWN: matrix(256, 192, bits, 128)}  # UP's groups could be 96 and 96.
    (save(tmp_path, layers, format) / "config.json").unlink()
    assert_reads(tmp_path, layers)


def test_a_group_size_that_nothing_tells_is_not_guessed(tmp_path):
    save(tmp_path, {UP: matrix(192, 64, group_size=128)}, "awq", {})
    refused(tmp_path, ValueError, "model.safetensors", f"{UP}.scales", "group_size")


@pytest.mark.parametrize("file", ["quantize_config.json", "quant_config.json", "quantization_config.json"])
@pytest.mark.parametrize("also", [{}, {"quant_method": "gptq", "bits": 4}])
def test_the_config_may_be_in_any_file(tmp_path, file, also):
    layers = pair()
    write_json(save(tmp_path, layers, "gptq_v2", also) / file, settings_of("gptq_v2"))
    assert_reads(tmp_path, layers)


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("gptq", {"wbits": 4, "groupsize": 48}),
        ("gptq", {"quant_method": "GPTQ", "bits": 4.0, "group_size": 48, "version": "1.0", "pack_dtype": "int32"}),
        ("gptq_v2", {"format": "gptq_v2"}),
        ("gptq_v2", {"version": "GPTQ_V2"}),
        ("awq", {"w_bit": 4, "q_group_size": 48, "version": "GEMM", "zero_point": True}),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
        ("gptq_v2", {"quant_method": "auto-round", "packing_format": "auto_round:gptqmodel"}),
        ("gptq_v2", {"quant_method": "auto-round", "packing_format": "auto_round"}),
        ("awq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "group_size": 48}),
    ],
)
def test_each_writer_has_its_own_words(tmp_path, format, settings):
    layers = pair(group_size=48)
    assert_reads(save(tmp_path, layers, format, settings), layers)


@pytest.mark.parametrize("how", written.SAVINGS)
@pytest.mark.parametrize("format", FORMATS)
def test_json_files_load_however_they_were_saved(tmp_path, format, how):
    layers, settings = pair(group_size=48), settings_of(format, 4, 48) | {"is_marlin_format": False}
    write_json(save(tmp_path, layers, format, settings) / "quantize_config.json", settings)
    shard(tmp_path)
    clean = Checkpoint(tmp_path).settings
    written.resave(tmp_path, how)
    assert assert_reads(tmp_path, layers).settings == clean


@pytest.mark.parametrize("dynamic", [{}, {"+:.*down": {"bits": 8, "group_size": 64}, "-:.*gate": {}}])
def test_each_layer_has_its_own_bits_and_groups(tmp_path, dynamic):
    layers = {UP: matrix(64, 128), DOWN: matrix(128, 64, 8, 64), "lm_head": matrix(64, 96, 8, 16)}
    plain = {"model.layers.0.gate.weight": torch.ones(2, 2)}
    save(tmp_path, layers, "gptq", settings_of("gptq") | {"dynamic": dynamic}, plain)
    assert assert_reads(tmp_path, layers).plain == list(plain)


def test_a_bias_is_dropped_by_its_values(tmp_path):
    biases = {f"{UP}.bias": torch.zeros(128).half(), f"{DOWN}.bias": torch.ones(64).half()}
    checkpoint = Checkpoint(save(tmp_path, pair(), plain=biases))
    assert checkpoint.linear(UP).bias is None
    assert torch.equal(checkpoint.linear(DOWN, dtype=torch.float32).bias, torch.ones(64))
    assert checkpoint.plain == []


@pytest.mark.parametrize("g_idx", [None, torch.zeros_like, lambda x: x[:0]], ids=["absent", "zeros", "empty"])
def test_early_files_have_no_order_and_wide_scales(tmp_path, g_idx):
    layers = pair()
    save(tmp_path, layers, settings={}, plain={"model.layers.0.rotary_emb.inv_freq": torch.ones(4)})
    edit(tmp_path, {f"{UP}.g_idx": g_idx, f"{UP}.scales": torch.Tensor.float})
    assert assert_reads(tmp_path, layers).plain == []


@pytest.mark.parametrize(("bits", "settings"), [(4, {}), (3, {"bits": 3})])
def test_the_earliest_files_have_zeros_times_scales(tmp_path, bits, settings):
    made = matrix(64, 32, bits, -1, lowest=0)
    old = {
        "zeros": (made.zeros * made.scales.float()).T,
        "scales": made.scales.float().T,
        "qzeros": None,
        "g_idx": None,
    }
    edit(save(tmp_path, {UP: made}, settings=settings), {f"{UP}.{part}": x for part, x in old.items()})
    assert_reads(tmp_path, {UP: made})
    edit(tmp_path, {f"{UP}.zeros": lambda x: x + old["scales"] / 2})
    with pytest.raises(ValueError, match=f"{UP}.zeros must be the scales times whole numbers"):
        Checkpoint(tmp_path).linear(UP)


def test_a_zero_point_of_0_in_version_1_is_trusted_only_from_gptqmodel(tmp_path):
    layers = pair(lowest=0)
    assert_reads(save(tmp_path, layers, settings={"bits": 4, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}), layers)
    with pytest.warns(UserWarning, match=f"model.safetensors: {UP}.qzeros has a zero point of 0") as seen:
        assert_reads(save(tmp_path, layers), layers)
    assert len(seen) == 1


@pytest.mark.parametrize(("stored", "said"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_a_symmetric_model_under_the_wrong_version_gets_a_warning(tmp_path, stored, said):
    checkpoint = Checkpoint(save(tmp_path, pair(sym=True), stored, settings_of(said, sym=True)))
    with pytest.warns(UserWarning, match=f'set "checkpoint_format" to "{stored}"'):
        checkpoint.linear(UP)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_with_no_config_an_asymmetric_version_2_gets_a_warning(tmp_path, bits):
    made = matrix(256, 64, bits, order="shuffled")
    zeros = made.zeros.clamp(2 ** (bits - 2), 2**bits - 2)
    layers = {UP: made._replace(zeros=zeros, codes=zeros[made.g_idx] + torch.randint(-1, 2, made.codes.shape))}
    assert_reads(save(tmp_path, layers, "gptq", {}), layers)
    with pytest.warns(UserWarning, match=f'{UP}.qzeros is read as gptq.*"checkpoint_format": "gptq_v2"'):
        Checkpoint(save(tmp_path, layers, "gptq_v2", {})).linear(UP)
    write_json(tmp_path / "quantize_config.json", {"checkpoint_format": "gptq_v2"})
    assert_reads(tmp_path, layers)


def with_clutter(folder):
    save_file({"logits": torch.ones(1)}, folder / "expected.safetensors")
    save_file({"base_model.model.up.lora_A.weight": torch.ones(1)}, folder / "adapter_model.safetensors")
    (folder / "._model.safetensors").write_bytes(b"\0\5\26\7")
    (folder / "training_args.bin").write_bytes(b"")
    return folder


@pytest.mark.parametrize(
    ("names", "index"),
    [
        (["gptq_model-4bit-32g"], None),
        (["llama-1.1b.no-act.order"], None),
        (["model-00001-of-00002", "model-00002-of-00002"], "model"),
        (["model-00001-of-00002", "model-00002-of-00002"], None),
        (["part-0-of-2", "part-1-of-2"], None),
        (["a", "b", "c"], "gptq_model"),
        (["a", "b", "c"], None),
    ],
)
def test_weights_are_found_under_any_names(tmp_path, names, index):
    layers = pair()
    shard(save(tmp_path, layers, plain=NORM), names, index)
    assert assert_reads(with_clutter(tmp_path), layers).plain == list(NORM)


def test_quantised_weights_are_preferred_to_the_original_beside_them(tmp_path):
    layers = pair()
    shard(save(tmp_path, layers, plain=NORM), ["4bit"], None)
    save_file({f"{UP}.weight": torch.ones(2, 2), **NORM}, tmp_path / "model.safetensors")
    assert assert_reads(tmp_path, layers).plain == list(NORM)


def test_of_two_models_in_a_folder_one_must_be_named(tmp_path):
    layers = pair()
    shard(save(tmp_path, pair()), ["other"], None)
    shard(save(tmp_path, layers), ["v1.5"], None)
    refused(tmp_path, ValueError, "other.safetensors and v1.5.safetensors both hold", "model_file_base_name")
    assert_reads(tmp_path / "v1.5.safetensors", layers)
    write_json(tmp_path / "quantize_config.json", {"model_file_base_name": "v1.5"})
    assert_reads(tmp_path, layers)


def test_a_model_in_floats_has_only_plain_tensors(tmp_path):
    checkpoint = Checkpoint(with_clutter(save(tmp_path, {}, settings={}, plain=NORM)))
    assert (checkpoint.layers, checkpoint.plain) == ({}, list(NORM))
    with pytest.raises(ValueError, match=r"model.safetensors: lm_head.weight is missing"):
        checkpoint.tensor("lm_head.weight")
    refused(save(tmp_path, {}, plain=NORM), ValueError, "config.json says that the model is quantised")


def test_a_layer_outlives_its_file_and_the_checkpoint_does_not_keep_it(tmp_path):
    layers = pair()
    checkpoint = Checkpoint(save(tmp_path, layers, plain={f"{UP}.bias": torch.ones(128), **NORM}))
    layer, norm, file = checkpoint.linear(UP), checkpoint.tensor(*NORM), tmp_path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert torch.equal(layer.dequantize(), layers[UP].weights) and layer.bias.eq(1).all() and norm.any()
    words = weakref.ref(layer.qweight)
    del layer
    assert words() is None


@pytest.mark.parametrize(
    ("keep", "message"), [(-1, "ends within model.layers.0."), (100, "is truncated"), (0, "is truncated")]
)
@pytest.mark.parametrize("name", ["model", "4bit"])
def test_a_truncated_file_is_named(tmp_path, name, keep, message):
    shard(save(tmp_path, pair()), [name], None)
    file = tmp_path / f"{name}.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    refused(tmp_path, ValueError, str(file), message)


@pytest.mark.parametrize(
    ("content", "message"), [(b"version https://git-lfs", "git lfs pull"), (b"<html>Not found</html>", "not a whole")]
)
def test_a_file_that_is_something_else_is_named(tmp_path, content, message):
    (save(tmp_path, pair()) / "model.safetensors").write_bytes(content)
    refused(tmp_path, ValueError, "model.safetensors", message)


@pytest.mark.parametrize("index", ["model", None])
@pytest.mark.parametrize("number", [1, 2])
def test_a_missing_shard_is_named(tmp_path, index, number):
    shard(save(tmp_path, pair()), index=index)
    (tmp_path / f"model-0000{number}-of-00002.safetensors").unlink()
    refused(tmp_path, ValueError, f"model-0000{number}-of-00002.safetensors is missing", DOWN if index else "2 shards")


def test_an_index_must_match_its_shards_and_stay_in_its_folder(tmp_path):
    shard(save(tmp_path / "model", pair()), ["a", "b"])
    index = tmp_path / "model/model.safetensors.index.json"
    shutil.copy(tmp_path / "model/a.safetensors", tmp_path)
    for homes, message in [
        ({"x.weight": "a.safetensors"}, "a.safetensors lacks x.weight"),
        ({"x.weight": "../a.safetensors"}, "is missing"),
        ({"x.weight": 1}, "must have a weight_map"),
        (None, "must have a weight_map"),
    ]:
        write_json(index, {"weight_map": homes})
        refused(index.parent, ValueError, message)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("bits", "size"), [(4, 64), (4, -1), (8, 32)])
def test_shapes_that_contradict_the_config_are_named(tmp_path, format, bits, size):
    save(tmp_path, pair(), format, settings_of(format, bits, size))
    if (format, bits) == ("awq", 8):
        refused(tmp_path, NotImplementedError, "config.json", "8 bits")
    else:
        said = f"config.json says bits={bits} and group_size={size}"
        refused(tmp_path, ValueError, "model.safetensors: model.layers.0.", "4 bits", said)


def test_every_config_file_is_held_to_the_tensors_and_to_the_others(tmp_path):
    own = save(tmp_path, pair(), "gptq_v2") / "quantize_config.json"
    write_json(own, {"bits": 8})
    refused(tmp_path, ValueError, "qweight", "quantize_config.json says bits=8")
    write_json(own, {"checkpoint_format": "gptq"})
    refused(tmp_path, ValueError, "quantize_config.json says gptq and", "config.json says gptq_v2")


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("gptq", {"g_idx": lambda x: x + 1}, "g_idx is out of range"),
        ("gptq", {"g_idx": lambda x: x - 1}, "g_idx is out of range"),
        ("gptq", {"g_idx": lambda x: x[:-8]}, "g_idx has 120 entries"),
        ("gptq", {"qzeros": None}, "qzeros is missing"),
        ("gptq", {"qweight": None}, "qweight is missing"),
        ("gptq", {"scales": lambda x: x[:2]}, "scales has shape (2, 64)"),
        ("gptq", {"scales": lambda x: x[:, :32]}, "scales has shape (4, 32)"),
        ("gptq", {"qzeros": lambda x: x[:, :7]}, "qzeros has shape (4, 7)"),
        ("gptq", {"qweight": torch.Tensor.short}, "qweight has dtype int16"),
        ("gptq", {"bias": torch.ones(3)}, "bias has shape (3,)"),
        ("gptq", {"scales": lambda x: x[:2], "qzeros": lambda x: x[:2], "g_idx": None}, "qweight has 128 inputs"),
        ("awq", {"qweight": lambda x: x[:, :4]}, "qweight has shape (128, 4)"),
        ("awq", {"qzeros": lambda x: x[:2]}, "qzeros has shape (2, 8)"),
        ("awq", {"scales": lambda x: x[:2], "qzeros": lambda x: x[:2]}, "qweight has 128 inputs"),
        ("compressed-tensors", {"weight_zero_point": None}, "weight_zero_point is missing"),
        ("compressed-tensors", {"weight_shape": torch.tensor([32, 128])}, "weight_packed has shape (64, 16)"),
        ("compressed-tensors", {"weight_shape": torch.tensor([64])}, "weight_shape is [64]"),
        ("compressed-tensors", {"weight_g_idx": torch.arange(128)}, "weight_g_idx is out of range"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file_before_any_layer_is_read(tmp_path, format, changes, message):
    edit(save(tmp_path, pair(), format), {f"{DOWN}.{part}": change for part, change in changes.items()})
    refused(tmp_path, ValueError, f"{tmp_path / 'model.safetensors'}: {DOWN}.{message}")


def test_a_layer_that_has_lost_its_order_is_named(tmp_path):
    edit(save(tmp_path, pair(order="shuffled")), {f"{DOWN}.g_idx": None})
    refused(tmp_path, ValueError, f"model.safetensors: {DOWN}.g_idx is missing")


def test_a_scale_that_is_not_finite_is_named_with_its_shard(tmp_path):
    edit(save(tmp_path, pair()), {f"{DOWN}.scales": lambda x: x / 0})
    shard(tmp_path)
    with pytest.raises(ValueError, match=f"model-00002-of-00002.safetensors: {DOWN}.scales holds"):
        Checkpoint(tmp_path).linear(DOWN)


def compressed(group=(), weights=(), **top):
    settings = settings_of("compressed-tensors") | top
    settings["config_groups"]["group_0"].update(group)
    settings["config_groups"]["group_0"]["weights"].update(weights)
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "squeeze"}, "quant_method is 'squeeze'"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        *(({"checkpoint_format": name}, name) for name in ("marlin", "bitblas", "gptq_p")),
        ({"quant_method": "gptq", "format": "gptq_v3"}, "gptq_v3"),
        ({"is_marlin_format": "true"}, "is_marlin_format"),
        ({"bits": 6}, "6 bits"),
        ({"pack_dtype": "int16"}, "pack_dtype"),
        ({"quant_method": "auto-round", "packing_format": "fake"}, "packing_format"),
        ({"quant_method": "auto-round", "packing_format": "auto_round", "data_type": "mx_fp"}, "data_type"),
        *(({"quant_method": "awq", "version": name}, name) for name in ("gemv", "GEMV_FAST", "marlin")),
        (compressed(format="float-quantized"), "float-quantized"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        (compressed(group={"input_activations": {"num_bits": 8}}), "input_activations"),
        (compressed(weights={"num_bits": 3}), "3 bits"),
        (compressed(weights={"type": "float"}), "type"),
        (compressed(weights={"strategy": "block"}), "strategy"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, settings, message):
    refused(save(tmp_path, pair(), settings=settings), NotImplementedError, "config.json", message)


def test_an_unknown_method_names_a_tensor_but_downloads_none(tmp_path):
    local = Folder.local(save(tmp_path, pair(), settings={"quant_method": "squeeze"}))
    refused(local, ValueError, "model.safetensors: model.layers.0.", ".qweight", "config.json", "squeeze")
    remote = Folder("someone/tiny", local.names, {"config.json": tmp_path / "config.json"}.__getitem__)
    refused(remote, ValueError, "config.json", "squeeze")


def test_other_layouts_are_refused_by_their_tensors_too(tmp_path):
    refused(save(tmp_path, pair(bits=5), "gptq_v2", {}), NotImplementedError, "qzeros", "5 bits")
    save(tmp_path, pair(), plain={f"{UP}.input_scale": torch.ones(1)})
    refused(tmp_path, NotImplementedError, f"{UP}.input_scale")
    save(tmp_path, {}, settings={}, plain={f"{UP}.B": torch.ones(1).int(), f"{UP}.s": torch.ones(1)})
    refused(tmp_path, NotImplementedError, f"{UP}.B", "Marlin")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"bits": 4,', "not valid JSON"),
        ("", "not valid JSON"),
        ("[4]", "must hold a JSON object"),
        ('{"bits": "four"}', 'bits is "four"'),
        ('{"bits": true}', "bits is true"),
        ('{"group_size": 0}', "group_size is 0"),
        ('{"sym": "perhaps"}', "sym is"),
        ('{"dynamic": [1]}', "dynamic is"),
        (json.dumps({"format": "gptq", "checkpoint_format": "gptq_v2"}), "they must agree"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (save(tmp_path, pair()) / "quantize_config.json").write_text(text)
    refused(tmp_path, ValueError, "quantize_config.json", message)


@pytest.mark.parametrize("name", ["llama-4bit.pt", "pytorch_model.bin"])
def test_a_pickle_is_refused_without_being_opened(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps({}))
    for source in (tmp_path, tmp_path / name):
        refused(source, NotImplementedError, f"{name} is a pickle", "save_file")
    (tmp_path / name).unlink()
    refused(tmp_path, ValueError, "has no weights")
    refused(tmp_path / name, ValueError, "is not a folder")


@pytest.mark.parametrize("name", written.FIXTURE_NAMES)
def test_what_the_quantisers_wrote_is_listed(name):
    checkpoint = Checkpoint(written.fixture(name))
    assert (len(checkpoint.layers), len(checkpoint.plain)) == (14, 7)
    assert checkpoint.layers["model.layers.1.mlp.down_proj"][:4] == (4, 384, 128, int(name.rpartition("g")[2]))
    assert all(checkpoint.linear(layer).bias is None for layer in checkpoint.layers)


@pytest.mark.slow
def test_reading_needs_no_transformers(tmp_path):
    code = f"""
import sys; sys.modules.update(transformers=None, huggingface_hub=None, triton=None)
from warpwave.quant.formats.checkpoint import Checkpoint
print(Checkpoint(sys.argv[1]).linear({UP!r}).in_features)
"""
    result = subprocess.run([sys.executable, "-c", code, save(tmp_path, pair())], capture_output=True, text=True)
    assert result.stdout == "64\n", result.stderr
