import math
from dataclasses import replace

import pytest

from tests.search.landscape import GRID, Landscape, bowl, participants, point
from tuner.core.config import Config
from tuner.search.contest import Contest
from tuner.search.effort import FULL, QUICK
from tuner.search.final import choose, enter, measure_in_rounds
from tuner.search.statistics import estimate
from tuner.search.subject import Rejected
from tuner.store.records import Candidate

CUDNN, FLASH, UNFUSED = (
    Candidate("torch", Config(backend=n)) for n in ("cudnn", "flash", "unfused")
)


def contest(subject, effort=QUICK, trials=45, rivals=False, deadline=math.inf, kernels=(), **more):
    held = Contest(subject, participants(*kernels, **more), effort, trials=trials, seed=0)
    if rivals:
        held.measure_outside({FLASH: "rival", CUDNN: "rival", UNFUSED: "unfused"})
    held.screening.run(deadline, lambda _: None)
    return held.decide(deadline)


def with_values(values, **options):
    return Landscape(lambda c: values[c] if c in values else bowl(c), **options)


def challenger_wins(subject, challenger, seed):
    entered = [enter(subject.trial(c), "best") for c in (point(8, 3), challenger)]
    return choose(measure_in_rounds(subject, entered, QUICK, seed=seed), [0, 1], [0]) == 1


@pytest.mark.parametrize("noise", [0.005, 0.05])
def test_one_config_entered_twice_is_called_a_gain_at_most_once_in_20(noise):
    subjects = (Landscape(noise=noise, drift=0.002, seed=seed) for seed in range(100))
    assert sum(challenger_wins(s, point(8, 3), seed) for seed, s in enumerate(subjects)) <= 5


def test_a_real_gain_of_3_percent_is_found_under_20_percent_of_drift():
    subjects = (with_values({point(0, 0): 97}, noise=0.005, drift=0.005, seed=s) for s in range(40))
    assert sum(challenger_wins(s, point(0, 0), seed) for seed, s in enumerate(subjects)) >= 38


def test_rounds_are_shuffled_and_go_on_while_the_twins_disagree():
    def rounds(noise):
        subject = Landscape(noise=noise)
        entered = [enter(subject.trial(point(x, 0)), "best") for x in range(4)]
        measured = measure_in_rounds(subject, entered, QUICK)
        orders = {tuple(subject.sampled[i : i + 5]) for i in range(0, len(subject.sampled), 5)}
        assert len(orders) > 5
        assert all(len(set(order)) == 4 for order in orders)
        return len(measured.contenders[0].samples)

    assert (rounds(0.0), rounds(0.2)) == QUICK.rounds


def test_a_lucky_trial_neither_wins_nor_lends_its_time():
    subject = Landscape(noise=0.002)
    subject.screened[point(0, 0)] = 95.0
    final = contest(subject)
    winner, (default,) = final.at(final.winner), final.with_role("default")
    assert winner.candidate == point(8, 3)
    assert winner.time_us == pytest.approx(estimate(winner.samples).value)
    assert winner.interval[0] < winner.time_us < winner.interval[1]
    assert "best" in default.roles
    assert default.time_us == pytest.approx(bowl(point(0, 0)), rel=0.01)
    assert final.at(final.baseline) is default
    assert 0 < final.noise < 0.01


@pytest.mark.parametrize(("time_us", "keeps"), [(100.2, True), (105, False)])
def test_the_incumbent_keeps_a_tie_and_no_more(time_us, keeps):
    incumbent = point(99, 99)
    final = contest(with_values({incumbent: time_us}, noise=0.002), incumbents=[incumbent])
    assert final.at(final.winner).candidate == (incumbent if keeps else point(8, 3))


@pytest.mark.parametrize(("time_us", "winner"), [(80, CUDNN), (100.1, CUDNN), (110, point(8, 3))])
def test_the_fastest_rival_wins_unless_beaten_and_our_best_is_kept(time_us, winner):
    final = contest(with_values({CUDNN: time_us, FLASH: 300, UNFUSED: 1}), rivals=True)
    chosen = [
        final.at(position).candidate for position in (final.winner, final.own, final.baseline)
    ]
    assert chosen == [winner, point(8, 3), CUDNN]
    assert {c.candidate: c.time_us for c in final.with_role("rival")} == {
        CUDNN: time_us,
        FLASH: 300,
    }
    assert [c.time_us for c in final.with_role("unfused")] == [1]


def test_a_fast_rival_above_the_tolerance_keeps_no_right_one_out_of_the_final():
    subject = with_values({CUDNN: 10, FLASH: 50, UNFUSED: 900})
    trial = subject.trial
    subject.trial = lambda c: replace(trial(c), error=0.2 if c == CUDNN else 0.0, tolerance=0.1)
    final = contest(subject, rivals=True)
    assert (final.at(final.winner).candidate, final.at(final.baseline).candidate) == (FLASH, CUDNN)


def test_a_rival_above_the_tolerance_is_timed_but_cannot_win():
    subject = with_values({CUDNN: 50})
    rival = replace(subject.trial(CUDNN), error=0.2, tolerance=0.1)
    measured = measure_in_rounds(
        subject, [enter(subject.trial(point(8, 3)), "best"), enter(rival, "rival")], QUICK
    )
    assert measured.contenders[1].time_us == 50
    assert choose(measured, [0, 1], [1]) == 0


def test_a_leader_that_crashes_in_the_final_loses_and_the_noise_is_still_measured():
    subject = Landscape(noise=0.002)
    subject.dies_after[point(8, 3)] = 4
    final = contest(subject)
    assert final.at(final.winner).time_us == pytest.approx(103, rel=0.01)
    crashed = [c for c in final.contenders if c.candidate == point(8, 3)]
    assert {(c.status, c.time_us, c.samples) for c in crashed} == {("crashed", None, ())}
    assert final.noise is not None


def test_full_measures_the_winners_neighbours_and_moves_to_a_better_one():
    final = contest(Landscape(), FULL, trials=1)
    winner = final.at(final.winner)
    assert winner.candidate == final.neighbours[0].candidate == point(8, 3)
    changed = [
        c.config.items() - winner.config.items() for c in final.neighbours if "neighbour" in c.roles
    ]
    assert sorted(map(len, changed)) == [1] * 22


def test_a_spent_budget_buys_no_neighbour():
    subject = Landscape()
    contest(subject, FULL, trials=10, deadline=0)
    assert subject.tried == [point(0, 0)]


def at_the_power_limit(short, sustained, **options):
    """`sustained` has the times that differ on long samples."""
    subject = with_values(short | {FLASH: 300, UNFUSED: 900}, **options)
    on_short_samples = subject.sampler

    def sampler(candidate):
        def sample(seconds):
            if seconds < 0.2 or candidate not in sustained:
                return on_short_samples(candidate)(seconds)
            if sustained[candidate] is None:
                raise Rejected("crashed", "it died")
            return sustained[candidate]

        return sample

    subject.sampler, subject.sustained_sample_s = sampler, lambda: 0.2
    return subject


@pytest.mark.parametrize("effort", [QUICK, FULL])
@pytest.mark.parametrize(("sustained_us", "winner"), [(110, point(8, 3)), (125, CUDNN)])
def test_at_the_power_limit_the_sustained_times_count(effort, sustained_us, winner):
    subject = at_the_power_limit({CUDNN: 121}, {point(8, 3): sustained_us})
    final = contest(subject, effort, rivals=True, incumbents=[point(8, 4)])
    own, baseline = final.at(final.own), final.at(final.baseline)
    assert (final.at(final.winner).candidate, own.candidate) == (winner, point(8, 3))
    assert (own.time_us, final.on_short_samples(own).time_us) == (sustained_us, 100)
    assert len(own.samples) == len(baseline.samples) == effort.sustained_rounds
    assert final.sustained_speedup == 121 / sustained_us
    assert bool(final.neighbours) == effort.neighbours


def test_with_no_baseline_the_sustained_time_counts_too():
    held = Contest(
        at_the_power_limit({}, {point(8, 3): 110}), participants(), QUICK, trials=45, seed=0
    )
    held.measure_outside({})
    held.screening.run(math.inf, lambda _: None)
    final = held.decide(math.inf)
    assert (final.baseline, final.sustained_speedup) == (None, None)
    assert (final.at(final.winner).time_us, final.at(final.own).time_us) == (110, 110)


@pytest.mark.parametrize(("incumbents", "winner"), [([point(8, 3)], point(8, 3)), ([], CUDNN)])
def test_only_an_incumbent_of_ours_keeps_a_tie_at_sustained_power(incumbents, winner):
    subject = at_the_power_limit({CUDNN: 110}, {point(8, 3): 110.1})
    final = contest(subject, rivals=True, incumbents=incumbents)
    assert final.at(final.winner).candidate == winner


@pytest.mark.parametrize("incumbents", [[], [point(8, 3)]])
@pytest.mark.parametrize(
    ("short_us", "sustained_us", "winner"),
    [(104, 106, point(0, 0)), (104, 109.8, point(8, 3)), (108, 90, point(8, 3))],
    ids=["draws less power", "barely ahead", "far behind on short samples"],
)
def test_a_default_that_is_close_behind_may_win_at_sustained_power(
    incumbents, short_us, sustained_us, winner
):
    sustained = {point(8, 3): 110, point(0, 0): sustained_us}
    subject = at_the_power_limit({point(0, 0): short_us, CUDNN: 130}, sustained)
    held = Contest(subject, participants(incumbents=incumbents), QUICK, trials=len(GRID), seed=0)
    held.measure_outside({CUDNN: "rival"})
    held.screening.run(math.inf, lambda _: None)
    final = held.decide(math.inf)
    assert (final.at(final.winner).candidate, final.own) == (winner, final.winner)
    assert final.sustained_speedup == 130 / sustained[winner]


def test_a_leader_that_dies_under_sustained_load_gives_way_to_the_next():
    final = contest(at_the_power_limit({CUDNN: 150}, {point(8, 3): None}), rivals=True)
    assert (final.at(final.winner).time_us, final.sustained_speedup) == (103, 150 / 103)
    assert {c.status for c in final.contenders if c.candidate == point(8, 3)} == {"crashed"}


def interrupted_often(seed, cudnn_us):
    """The search is undisturbed. In the final, half of the samples take up to 30 times as long."""
    subject = with_values({CUDNN: cudnn_us, FLASH: 9000, UNFUSED: 9000}, seed=seed)

    def delay():
        return subject.random.uniform(1, 30) if subject.random.random() < 0.5 else 1

    subject.sampler = lambda candidate: lambda _: subject.truth(candidate) * delay()
    return subject


@pytest.mark.parametrize(("cudnn_us", "kernel"), [(1000, "fast"), (30, "torch")])
def test_noise_does_not_hand_the_win_to_a_kernel_that_is_three_times_slower(cudnn_us, kernel):
    effort = replace(QUICK, rounds=(10, 10))
    finals = [contest(interrupted_often(s, cudnn_us), effort, 20, rivals=True) for s in range(12)]
    assert {final.at(final.winner).kernel for final in finals} == {kernel}
    assert all(final.noisy for final in finals)


@pytest.mark.parametrize(("is_contended", "threads"), [(False, 8), (True, 0)])
def test_beside_other_work_the_number_of_threads_stays_as_it_is(is_contended, threads):
    subject = Landscape()
    subject.threads = lambda candidate: candidate.config["x"]
    subject.is_contended = lambda: is_contended
    final = contest(subject)
    assert (final.at(final.winner).config["x"], final.noisy) == (threads, is_contended)


@pytest.mark.parametrize(
    ("kernels", "unknown", "winner"),
    [
        (("slow", "fast"), "slow", point(0, 0)),
        (("slow", "fast"), "fast", point(8, 3)),
        (("fast", "slow"), "fast", point(8, 3)),
    ],
)
def test_a_kernel_whose_threads_are_unknown_bars_no_other_and_is_not_barred(
    kernels, unknown, winner
):
    subject = Landscape()
    subject.threads = lambda c: None if c.kernel == unknown else c.config["x"]
    subject.shares_cores, subject.is_contended = True, lambda: True
    final = contest(subject, trials=90, kernels=kernels)
    assert final.at(final.winner).candidate == winner


@pytest.mark.parametrize("effort", [QUICK, FULL], ids=lambda effort: effort.name)
def test_on_shared_cores_one_interrupted_trial_does_not_rule_out_a_kernel(effort):
    subject = Landscape()
    subject.shares_cores, subject.screened[point(0, 0)] = True, 1e6
    final = contest(subject, effort, trials=2, deadline=0, kernels=("slow", "fast"))
    winner = final.at(final.winner)
    assert (winner.candidate, winner.time_us) == (point(0, 0), bowl(point(0, 0)))


@pytest.mark.parametrize(("shares_cores", "entered"), [(False, 0), (True, 1)])
def test_a_kernel_far_behind_enters_its_best_config_only_on_shared_cores(shares_cores, entered):
    subject = Landscape()
    subject.shares_cores = shares_cores
    contenders = contest(subject, kernels=("fast", "slow")).contenders
    slow = sorted((c for c in subject.tried if c.kernel == "slow"), key=bowl)
    assert [c.candidate for c in contenders if c.kernel == "slow"] == slow[:entered]
