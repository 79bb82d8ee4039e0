"""The LoRA adapter: putting one on a model, and saving it in PEFT's format."""

import tempfile
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from warpwave.runtime.files import write_together

FILES = ("adapter_model.safetensors", "adapter_config.json")
_MODEL_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")  # A quantised model's file may have any name.


def attach(network: PreTrainedModel, rank: int) -> PeftModel:
    """Freeze the network, and give every linear layer but the output head a float32 adapter."""
    transposed = any(isinstance(module, Conv1D) for module in network.modules())  # GPT-2 stores weights [in, out].
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    adapted = get_peft_model(network, config)
    assert isinstance(adapted, PeftModel)
    return adapted


def check_output(folder: Path, model: str) -> None:
    """Raise now if `save` would fail after the training, or do harm. Creates nothing."""
    # Transformers applies any adapter that it finds beside a model's weights.
    weights = (path for pattern in _MODEL_WEIGHTS for path in folder.glob(pattern) if path.name not in FILES)
    if (folder / "config.json").is_file() and any(weights):
        raise ValueError(f"cannot save to {folder}: it is a model's own folder, and would change how that model loads")
    if folder.resolve() == Path(model).resolve():
        raise ValueError(f"cannot save to {folder}: a folder of that name would be loaded in place of the model")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    if not existing.is_dir():
        raise ValueError(f"cannot save to {folder}: {existing} is not a folder")
    for name in FILES:
        if (folder / name).is_dir():
            raise ValueError(f"cannot save to {folder}: {folder / name} is a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"cannot save to {folder}: {existing} is not writable ({error.strerror})") from None


def save(adapted: PeftModel, folder: Path) -> None:
    """Replace the adapter's two files in `folder`, and touch nothing else there."""
    # PEFT writes in place, and also rewrites any README.md it finds, so it gets a folder to itself.
    with tempfile.TemporaryDirectory() as scratch:
        adapted.save_pretrained(scratch, save_embedding_layers=False)
        write_together({folder / name: Path(scratch, name).read_bytes() for name in FILES})
