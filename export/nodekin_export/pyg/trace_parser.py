"""Parses a trace, from its output backwards, into convolutions and the functions between them."""

from typing import NamedTuple

import torch

from nodekin_export.pyg.convs import Affine, convert_conv
from nodekin_export.pyg.functions import ConvertedStep, UnsupportedCallError, convert_function
from nodekin_export.pyg.tracer import Call

_ADD_FUNCTIONS = ("add", "iadd", "radd")


class ConvBlock(NamedTuple):
    """Convolutions and residual connections whose outputs are summed, and the steps that follow the sum."""

    convs: list[Call]  # one for each relation
    residuals: list[Affine]
    following_steps: list[ConvertedStep]


def parse_trace(output: Call) -> tuple[list[ConvertedStep], list[ConvBlock]]:
    """Returns the steps before the first convolution, and the blocks in execution order."""
    blocks: list[ConvBlock] = []
    steps: list[ConvertedStep] = []
    call = output
    while call.name != "input":
        if call.conv is None and call.name not in _ADD_FUNCTIONS:
            steps = convert_function(call) + steps
            if len(call.sources) > 1:
                raise UnsupportedCallError(call, f"it combines {len(call.sources)} node states; expected 1")
            call = call.sources[0]
            continue
        terms = _expand_sum(call)
        convs = [term for term in terms if term.conv is not None]
        if not convs:
            raise UnsupportedCallError(call, "a residual must be added directly to a convolution's output")
        call = convs[0].sources[-1]  # of a (source, destination) pair of inputs, this is the destination
        residuals = [_convert_residual(term, call) for term in terms if term.conv is None]
        blocks.insert(0, ConvBlock(convs, residuals, steps))
        steps = []
    return steps, blocks


def convert_homogeneous_trace(output: Call) -> list[ConvertedStep]:
    """Returns the steps that compute `output` in a model with one node type and one relation."""
    steps, blocks = parse_trace(output)
    for convs, residuals, following_steps in blocks:
        if len(convs) > 1:
            raise UnsupportedCallError(convs[-1], f"{len(convs)} convolutions run in parallel; expected 1")
        if len(set(convs[0].sources)) > 1:
            raise UnsupportedCallError(
                convs[0], "it takes more than one tensor that depends on x; expected 1"
            )
        steps += convert_conv(convs[0], residuals) + following_steps
    return steps


def _expand_sum(call: Call) -> list[Call]:
    """Returns the terms of a possibly nested sum. An identity residual becomes an `identity` call."""
    if call.name not in _ADD_FUNCTIONS:
        return [call]
    if len(call.sources) != 2 or call.keywords:
        raise UnsupportedCallError(
            call, "an addition must have exactly 2 node states and no keyword arguments"
        )
    # A term that is the other term's input is a residual, even if it is itself a sum or a convolution.
    for residual, other_term in (call.sources, call.sources[::-1]):
        if any(
            leaf.conv is not None and leaf.sources[-1] is residual for leaf in _list_sum_leaves(other_term)
        ):
            return [*_expand_sum(other_term), Call("identity", sources=[residual])]
    return [term for source in call.sources for term in _expand_sum(source)]


def _list_sum_leaves(call: Call) -> list[Call]:
    if call.name not in _ADD_FUNCTIONS:
        return [call]
    return [leaf for source in call.sources for leaf in _list_sum_leaves(source)]


def _convert_residual(term: Call, conv_input: Call) -> Affine:
    if term.sources == [conv_input] and term.name == "identity":
        return Affine(torch.eye(conv_input.width), torch.zeros(conv_input.width))
    if term.sources == [conv_input] and term.name == "linear":
        weights = convert_function(term)[0].weights
        return Affine(weights["weight"], weights.get("bias", torch.zeros(term.width)))
    raise UnsupportedCallError(
        term, "a residual must be the convolution's input, or a linear layer of that input"
    )
