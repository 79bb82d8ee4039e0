"""The output folder: what may be written there, and what happens to a checkpoint that it already holds."""

import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path

from warpwave.llm.training import adapter, checkpoint, curve
from warpwave.llm.training.checkpoint import Checkpoint
from warpwave.runtime.files import write_together

CHECKPOINT = "adapter_checkpoint.safetensors"
_FILES = (*adapter.FILES, curve.TABLE, curve.PLOT, CHECKPOINT)
_MODEL_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")  # A quantised model's file may have any name.


def check(folder: Path, model: str) -> None:
    """Raise now if saving would fail after the training, or do harm. Creates nothing."""
    # Transformers applies any adapter that it finds beside a model's weights.
    weights = (path for pattern in _MODEL_WEIGHTS for path in folder.glob(pattern) if path.name not in _FILES)
    if (folder / "config.json").is_file() and any(weights):
        raise ValueError(f"cannot save to {folder}: it is a model's own folder, and would change how that model loads")
    if folder.resolve() == Path(model).resolve():
        raise ValueError(f"cannot save to {folder}: a folder of that name would be loaded in place of the model")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    if not existing.is_dir():
        raise ValueError(f"cannot save to {folder}: {existing} is not a folder")
    for name in _FILES:
        if (folder / name).is_dir():
            raise ValueError(f"cannot save to {folder}: {folder / name} is a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"cannot save to {folder}: {existing} is not writable ({error.strerror})") from None


def to_resume(folder: Path) -> Checkpoint | None:
    """None for a run that was killed as it wrote its first checkpoint, and so goes on from its start."""
    if (folder / CHECKPOINT).exists():
        return checkpoint.read(folder / CHECKPOINT)
    if _drafts(folder):
        return None
    reason = "the run there has finished, or saved none" if (folder / adapter.FILES[0]).exists() else "check --output"
    raise ValueError(f"cannot resume: {folder} holds no checkpoint; {reason}. To start anew, leave out --resume")


def check_fresh(folder: Path) -> None:
    """Refuse to start over a run that asked for checkpoints: a forgotten --resume is the likelier reason."""
    if (path := folder / CHECKPOINT).exists() and (saved := checkpoint.read(path)).save_every:
        raise ValueError(
            f"{folder} holds an unfinished run, at step {len(saved.progress.losses):,}; add --resume to go on with it, "
            f"give another --output, or delete {path}"
        )


def set_aside(folder: Path) -> Path | None:
    """Give the checkpoint that a signal left, if any, a name that no run touches."""
    if not (folder / CHECKPOINT).exists():
        return None
    names = (folder / f"{CHECKPOINT}.{number}" for number in itertools.count(1))
    return (folder / CHECKPOINT).rename(next(path for path in names if not path.exists()))


def save_checkpoint(folder: Path, state: Checkpoint) -> None:
    checkpoint.write(folder / CHECKPOINT, state)
    _remove(_drafts(folder))


def finish(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write a run's results, and only then remove its checkpoint. An earlier run's plot goes with its adapter."""
    write_together({folder / name: data for name, data in files.items()})
    _remove([*_drafts(folder), *(folder / name for name in _FILES if name not in files)])


def _drafts(folder: Path) -> list[Path]:
    """What `write_together` leaves when it is killed."""
    return [path for name in _FILES for path in folder.glob(f".{name}.{'[0-9a-f]' * 8}.tmp")]


def _remove(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
