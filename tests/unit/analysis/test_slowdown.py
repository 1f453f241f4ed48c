"""A job beside its own past, whose spans are long while it is steady and short after a change."""

import itertools

import pytest

from gpuprof_analysis.diagnosis.speed.rises import find_rise
from gpuprof_protos.formats.vitals import PHASES, Span

STEADY = [(10, 0.103), (10, 0.104)] * 4 + [(10, 0.105), (10, 0.104), (10, 0.106)] * 2 + [(27, 0.105)]


def rise_in(runs, means=None):
    firsts = itertools.accumulate((steps for steps, _ in runs), initial=11)
    spans = [
        Span(
            first,
            steps,
            steps,
            0,
            steps * (means or {}).get(pace, pace),
            pace,
            0,
            0,
            0,
            0,
            (0.0,) * len(PHASES),
        )
        for first, (steps, pace) in zip(firsts, runs, strict=False)
    ]
    return find_rise(spans, window_steps=52)


def test_a_fault_that_has_just_begun_does_not_turn_an_earlier_drift_into_a_slowdown():
    rise = rise_in([*STEADY, *[(5, 0.194)] * 4])

    assert (rise.first_step, rise.after, rise.fills_window) == (178, 0.194, False)


def test_a_drift_of_over_5_percent_does_not_stand_for_the_far_larger_rise_that_follows_it():
    rise = rise_in([*[(10, 0.160)] * 12, (30, 0.170), (30, 0.170), *[(4, 0.270)] * 6])

    assert (rise.first_step, rise.after, rise.fills_window) == (191, 0.270, False)


def test_it_is_dated_and_priced_once_it_holds_most_of_the_latest_steps():
    rise = rise_in([*STEADY, *[(5, 0.194)] * 11])

    assert (rise.first_step, round(rise.cost, 3), rise.fills_window) == (178, 0.09, True)


@pytest.mark.parametrize("typical", [0.13, 0.17])
def test_where_long_and_short_steps_alternate_the_rise_is_that_of_their_mean(typical):
    rise = rise_in([*STEADY, *[(6, typical)] * 11], means={typical: 0.15})

    assert rise.after == pytest.approx(0.15)


def test_a_rise_that_is_still_one_span_is_too_new_to_explain():
    rise = rise_in([*STEADY, (60, 0.15)])

    assert (rise.cost, rise.fills_window) == (pytest.approx(0.045, rel=0.05), False)
