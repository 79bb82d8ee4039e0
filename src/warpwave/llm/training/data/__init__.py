"""From a file of text, prompts or conversations to batches, in memory that does not grow with the file.

`shapes` reads a record, `turns` writes out a conversation, and `tokens` turns either into ids, which `store` keeps on
disk. `holding` sets some aside, `packing` lays the rest in rows, `order` shuffles, and `corpus` runs them all.
"""

from warpwave.llm.training.data.corpus import Corpus, open_corpus
from warpwave.llm.training.data.packing import IGNORED, Batch

__all__ = ["IGNORED", "Batch", "Corpus", "open_corpus"]
