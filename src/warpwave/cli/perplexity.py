"""Measure how well a language model predicts a text. Lower is better."""

import argparse

import warpwave
from warpwave.cli import console, loading
from warpwave.llm.documents import read_documents


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id")
    add("data", metavar="DATA", help='a text file, or JSONL with a "text" field in each record')
    add("--window", type=int, metavar="N", help="tokens that are read together (default: 2048, or the context if less)")
    add("--stride", type=int, metavar="N", help="from the start of one window to the next (default: the window)")
    add("--max-tokens", type=int, metavar="N", help="read only this many, from the start of the data")
    loading.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.max_tokens is not None and args.max_tokens < 2:
        raise ValueError(f"--max-tokens is {args.max_tokens}; it must be 2 or more")
    texts = read_documents(args.data)
    with console.plain_warnings("perplexity"):
        console.quieten_libraries()
        from warpwave.llm import perplexity

        model = warpwave.load(args.model, **loading.options(args))
        documents = perplexity.encoded(model.vocabulary, texts, args.max_tokens)
        score = perplexity.score(model.engine, documents, args.window, args.stride, progress=None)
    console.write(f"perplexity {score.perplexity:.4f} over {score.tokens} tokens\n")
    return 0
