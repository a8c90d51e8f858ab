from lockstep.cluster.supervision.backoff import HEALTHY_S, MAX_DELAY_S, Backoff


def test_quick_deaths_slow_down_but_never_give_up():
    backoff = Backoff()
    delays = [backoff.after_death(lived_s=1) for _ in range(2000)]
    assert delays[:4] == [0, 0.5, 1, 2]
    assert delays[-1] == MAX_DELAY_S
    assert backoff.after_death(lived_s=HEALTHY_S) == 0


def test_five_failed_starts_in_a_row_end_the_trying():
    backoff = Backoff()
    backoff.after_failed_start()
    backoff.after_death(lived_s=1)
    assert [backoff.after_failed_start() for _ in range(5)] == [0.5, 1, 2, 4, None]
