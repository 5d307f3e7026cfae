"""The taps of a Program: those that the equations of each cell show, and the rule that they must all obey."""

import collections

import pytest
import torch
from torch import nn

from ptpe_filter.program.cells import blocks_from, inputs_of, taps_of, variable_of
from ptpe_filter.program.ir import PRODUCTS, Level, Op, Program, Span, apply_linear, bearing, known_block
from ptpe_filter.program.pointwise import value
from tests.support.captures import captured
from tests.support.cells import CELLS, WIDTH


def cell(name):
    net = CELLS[name]().double()
    return captured(net, net.size)


def outline(program):
    """For each tap: its size, how many variables it has, and what its terms are."""
    return [
        (tap.span.size, len(tap.variables), sorted(program.ops[t.span.block].unit or "product" for t in tap.terms))
        for tap in taps_of(program)
    ]


def test_each_layer_of_an_mlp_is_a_tap_of_one_unit():
    net = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 5), nn.SiLU(), nn.Linear(5, 3))
    program = captured(net, 3).program
    assert outline(program) == [(7, 1, ["tanh"]), (5, 1, ["silu"])]
    for tap in taps_of(program):
        assert tap.terms == ((tap.span, (0,)),)
        assert tap.variables == program.ops[tap.span.block].inputs


def test_a_linear_map_has_none():
    assert taps_of(captured(nn.Linear(3, 2), 3).program) == ()


# c' = σ(f) c + σ(i) tanh(g) reads f, c, i and g. h' = σ(o) tanh(c') reads o and c'.
LSTM = [(WIDTH, 4, ["product", "product", "sigmoid", "sigmoid", "tanh"]), (WIDTH, 2, ["product", "sigmoid", "tanh"])]


@pytest.mark.parametrize(("name", "layers"), [("lstm", 1), ("lstm by hand", 1), ("stacked", 2)])
def test_an_lstm_layer_has_a_tap_at_c_and_one_at_h(name, layers):
    assert outline(cell(name).program) == layers * LSTM


def test_all_of_a_gru_leaves_at_h():
    ((size, _, terms),) = outline(cell("gru").program)
    assert (size, set(terms), terms.count("sigmoid"), terms.count("tanh")) == (
        WIDTH,
        {"product", "sigmoid", "tanh"},
        2,
        1,
    )


def test_a_gate_that_feeds_both_a_dense_map_and_the_output_is_a_tap():
    assert outline(cell("one gate").program)[0] == (WIDTH, 1, ["sigmoid"])


def test_parts_that_overlap_make_the_whole_block_a_tap_and_unread_ones_are_left_out():
    state, unit = Op("state", 4, Level.LINEAR), Op("unit", 4, Level.NONLINEAR, (Span(0, 0, 4),), unit="tanh")
    for second, taps in ((Span(1, 1, 2), [Span(1, 0, 4), Span(2, 0, 2)]), (Span(1, 2, 2), [Span(2, 0, 2)])):
        product = Op("product", 2, Level.NONLINEAR, (Span(1, 0, 2), second))
        program = Program((state, unit, product, unit), Span(2, 0, 2), 0)
        assert [tap.span for tap in taps_of(program)] == taps


def values_of(function, x, nudges):
    """Every block, with `nudges[span]` added to the results there."""
    program, constants, blocks = function.program, function.constants(x), [x]
    for block, op in enumerate(program.ops[1:], 1):
        inputs = [span.of(blocks[span.block]) for span in op.inputs]
        if not inputs:
            result = known_block(op, x[:0], constants)
        elif op.kind == "bearing":
            result = bearing(*inputs).detach()
        elif op.kind == "unit":
            result = value(op, inputs[0], constants)
        else:
            result = inputs[0] * inputs[1] if op.kind in PRODUCTS else apply_linear(op, inputs, constants)
        for span in (span for span in nudges if span.block == block):
            result = result + nn.functional.pad(nudges[span], (span.start, op.size - span.start - span.size))
        blocks.append(result)
    return blocks


@pytest.mark.parametrize("name", CELLS)
def test_a_residual_reaches_the_output_only_through_its_tap_value_for_value(name):
    function = cell(name)
    program, x = function.program, torch.randn(function.program.ops[0].size, dtype=torch.float64)

    def slopes(of, against):
        def nudged(by):
            return of.of(values_of(function, x, {against: by})[of.block])

        return torch.func.jacrev(nudged)(x.new_zeros(against.size))

    for tap in taps_of(program):
        onwards = slopes(program.output, tap.span)
        for term in tap.terms:
            local = slopes(tap.span, term.span)
            assert torch.equal(local, local.diagonal().diag())
            torch.testing.assert_close(slopes(program.output, term.span), onwards @ local)


@pytest.mark.parametrize("name", CELLS)
def test_each_source_is_in_one_tap_with_the_variables_that_it_reads(name):
    program = cell(name).program
    taps, counted = taps_of(program), collections.Counter()
    assert [tap.span for tap in taps] == sorted({tap.span for tap in taps})
    for tap in taps:
        are_products = [len(term.variables) == 2 for term in tap.terms]
        assert are_products == sorted(are_products)
        assert len(set(tap.variables)) == len(tap.variables)
        assert {span.size for span in (*tap.variables, *(term.span for term in tap.terms))} == {tap.span.size}
        for (span, variables), is_product in zip(tap.terms, are_products, strict=True):
            read = [variable_of(program, each) if is_product else each for each in inputs_of(program, span)]
            assert [tap.variables[v] for v in variables] == read
            counted.update((span.block, span.start + i) for i in range(span.size))
    sources = [(block, op) for block, op in enumerate(program.ops) if op.is_source or program.is_product(op)]
    assert counted == {(block, i): 1 for block, op in sources for i in range(op.size)}


def test_slopes_need_not_go_back_to_the_gates():
    program = cell("lstm").program
    taps = taps_of(program)
    needed = blocks_from(program, taps)
    assert {program.output.block, *(tap.span.block for tap in taps)} <= needed
    assert needed.isdisjoint(span.block for span in taps[0].variables)
