"""Programs around the small decoder. Machine code is found in the cache after the first."""

import functools

import dataflow as df
from dataflow import flow
from tests.generation.decoders import decoder
from tests.running import graph_of


@functools.cache
def llm(form="cached", crossed=False, context=None):
    return df.load_decoder(decoder(form, crossed), context=context)


def graph_for(model, **options):
    """Its input is "x". Its parameters are the options that are given as `[default]`."""
    graph = df.Graph()
    for key in options.keys() - {"stop"}:
        if isinstance(options[key], list):
            options[key] = graph.parameter(key, *options[key])
    ids, last = flow.generate(model, graph.input("x", (None,), "int64"), name="llm", **options)
    graph.output("ids", ids)
    graph.output("last", last)
    return graph


@functools.cache
def chat(backend="native", capacity=64, max_tokens=12, **options):
    """With a parameter for the temperature."""
    graph = graph_for(llm(), max_tokens=max_tokens, temperature=[0.0], **options)
    return df.compile(graph, backend, capacity=capacity)


def program_of(build, backend="numpy"):
    return df.compile(graph_of(lambda x: build(x)[0], (None,), "int64"), backend)


def ids_of(outputs):
    return [int(each) for each in outputs["ids"]]


async def read(stream, count):
    """So many ids, and the flag beside each."""
    ids, last = stream.read("ids"), stream.read("last")
    pairs = [(int(await anext(ids)), bool(await anext(last))) for _ in range(count)]
    return [each for each, _ in pairs], [flag for _, flag in pairs]
