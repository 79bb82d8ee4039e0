"""The demonstration: a small real model, and real text that every Python installation already has."""

from pydoc_data.topics import topics

from warpwave.llm.settings import Settings

MODEL = "HuggingFaceTB/SmolLM2-135M"
SETTINGS = Settings(steps=24, length=256, learning_rate=1e-3)

_DOCUMENT_CHARACTERS = 600  # Short enough that every row packs several documents.


def documents() -> list[str]:
    """Python's language reference, as `help()` shows it, in passages of a few paragraphs."""
    # The topics quote each other at length, and a repeated paragraph could be both trained on and held out.
    paragraphs = dict.fromkeys(part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
    passages = [""]
    for paragraph in paragraphs:
        if len(passages[-1]) >= _DOCUMENT_CHARACTERS:
            passages.append("")
        passages[-1] += paragraph + "\n\n"
    return [passage.strip("\n") for passage in passages]
